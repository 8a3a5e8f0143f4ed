"""What the log says about the data: the columns that were taken, and the rows that did not go in as they were."""

import logging
from collections.abc import Mapping, Sequence

from colo.data.cache import RowStore
from colo.data.corpus import Corpus, Encoding
from colo.data.mixture import Mixture
from colo.errors import ColoError

logger = logging.getLogger(__name__)

# Each fate that `Tally.note` may count, and how it ends the sentence "3 of 100 rows ...".
_FATES = {
    "empty": "are empty, and are left out",
    "unlabelled": "have no class, or one in data.ignore_labels, and are left out",
    "truncated": "are longer than {seq_len} tokens (data.seq_len), and are truncated",
    "targets_cut": "lose all their targets to truncation at {seq_len} tokens, and teach nothing",
    "no_targets": "have no target to learn, and teach nothing",
    "same_answers": "have the same 'chosen' and 'rejected' in their first {seq_len} tokens, and teach nothing",
    "column_left_out": "have a column that is not in their 'text', which is all that is trained on. To train on the "
    "other columns, set 'data.ignore_columns=[text]'",
    "unknown_role": "have a message whose role is not system, user, assistant or tool, and which is no target",
    "null_arguments": "have tool calls with null arguments, which are dropped as the padding that Arrow adds. To keep "
    "a null, give the arguments as a JSON string",
    "reasoning_dropped": "have reasoning in an earlier turn, which the chat template leaves out. To train on it, give "
    "that turn a row in which it is the last",
    "no_stop_token": "have a turn that the chat template ends with no special token, so generation cannot stop there",
    "blank_image": "have an image that is all of one colour",
    "dark_image": "have a grey image that the other images' range of levels would make blank, and are scaled alone",
}


def report_fates(name: str, store: RowStore, encoding: Encoding) -> None:
    """Warns of each fate that some of a source's rows met. Refuses a source that has nothing to teach."""
    counts, first = store.facts["counts"], store.facts["first"]
    _require_targets(name, store, encoding)
    for fate, outcome in _FATES.items():
        if counts.get(fate):
            share = f"{counts[fate]:,} of {counts['read']:,} rows"
            logger.warning("%s %s; the first is %s.", share, outcome.format(seq_len=encoding.seq_len), first[fate])


def fate_warnings(first: Mapping[str, str], encoding: Encoding) -> dict[str, str]:
    """The same for a stream, whose rows are not counted. `first` has where a row first met each fate."""
    warnings = {}
    for fate, where in first.items():
        warnings[fate] = f"Some rows {_FATES[fate].format(seq_len=encoding.seq_len)}; the first seen is {where}."
    return warnings


def _require_targets(name: str, store: RowStore, encoding: Encoding) -> None:
    counts = store.facts["counts"]
    read, cut = counts["read"], counts.get("targets_cut", 0)
    if len(store) and cut + counts.get("no_targets", 0) < read:
        return
    if counts.get("empty") == read:
        raise ColoError(f"{name}: the text is empty in all {read:,} rows. Fill it in, or check data.text_column.")
    if counts.get("unlabelled"):
        raise ColoError(f"{name}: no row has a class to learn. Give rows with labels, or check data.ignore_labels.")
    if cut:
        raise ColoError(
            f"{name}: truncation at {encoding.seq_len} tokens leaves none of the {read:,} rows with a target. "
            "Raise data.seq_len, or shorten the prompts."
        )
    raise ColoError(
        f"{name}: none of the {read:,} rows has a target to learn. Give rows with text, an answer (an "
        "'assistant' message, in a conversation) or labels other than -100."
    )


def report_corpus(corpus: Corpus, source_names: list[str], details: str, unused_columns: Sequence[str] = ()) -> None:
    """One line on what is trained on from one source."""
    if corpus.label_names:
        details += f"; {len(corpus.label_names)} classes"
    unused = f" Columns not used: {', '.join(unused_columns[:20])}." if unused_columns else ""
    logger.info(
        "Data: %s rows to train on and %s to evaluate, from %s (%s).%s",
        f"{corpus.train_rows:,}" if corpus.has_epochs else "a stream of",
        f"{corpus.val_rows:,}",
        " and ".join(source_names),
        details,
        unused,
    )


def report_mixture(mixture: Mixture) -> None:
    shares = [f"{name} {float(share):.1%}" for name, share in zip(mixture.sources, mixture.shares, strict=True)]
    logger.info("Rows are drawn from %s.", ", ".join(shares))
