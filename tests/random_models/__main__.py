"""A long run: python -m tests.random_models FIRST_SEED COUNT. It prints each draw that fails, and a tally."""

import sys
from collections import Counter

from tests.harness import RankFailure, run_on_ranks
from tests.random_models.draws import Draw, verdict


def main(first, count):
    tally = Counter()
    for seed in range(first, first + count):
        draw = Draw.of(seed)
        try:
            tally[run_on_ranks(draw.ranks, verdict, draw)[0]] += 1
        except (RankFailure, EOFError) as failure:
            tally["failed"] += 1
            print(draw, *repr(failure).split(r"\n")[-12:], sep="\n", flush=True)
    print(dict(tally))
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
