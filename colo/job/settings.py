"""The `train.*` settings that the loop reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from colo.data.limits import MAX_BATCH_ROWS
from colo.errors import ColoError

MAX_PROMPTS = 64
_PROFILED_STEPS = 3  # for train.profile=true
# The least value of each whole number.
_LEAST = {
    "steps": 0,
    "batch_size": 1,
    "log_every": 1,
    "eval_every": 0,
    "eval_rows": 1,
    "check_steps": 1,
    "patience": 1,
    "sample_tokens": 1,
    "profile": 0,
}
_MAY_BE_NULL = ("eval_every", "eval_rows", "patience")


@dataclass(frozen=True)
class TrainSettings:
    """The `train.*` keys that the loop reads. The others, such as `micro_batches` and `freeze`, go to `Setup`."""

    steps: int = 100
    batch_size: int = 16
    log_every: int = 10
    eval_every: int | None = 500  # None or 0: only at the start and the end
    eval_at_start: bool = True
    eval_rows: int | None = None  # None: the whole validation set
    sample: bool = True
    check_steps: int = 3  # for mode=check
    epochs: float | None = None  # in place of `steps`
    patience: int | None = None  # stop after this many evaluations in a row with no gain
    prompts: Sequence[str] = ()  # continued at each evaluation
    sample_tokens: int = 64  # the most that is generated for each of them
    profile: bool | int = False  # how many steps to trace

    def __post_init__(self) -> None:
        # The class is frozen, so values are put into their one form through `object`.
        if isinstance(self.profile, bool):
            object.__setattr__(self, "profile", _PROFILED_STEPS if self.profile else 0)
        prompts = [self.prompts] if isinstance(self.prompts, str) else self.prompts
        object.__setattr__(self, "prompts", tuple(prompts))

        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is None and name in _MAY_BE_NULL:
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise ColoError(f"train.{name}={value} must be a whole number, {least} or more.")
        if self.batch_size > MAX_BATCH_ROWS:
            raise ColoError(f"train.batch_size={self.batch_size} is past the limit of {MAX_BATCH_ROWS:,}. Lower it.")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise ColoError(f"train.epochs={self.epochs:g} must be more than 0, or null to go by train.steps.")
        if len(self.prompts) > MAX_PROMPTS:
            raise ColoError(f"train.prompts has {len(self.prompts)} prompts, past the limit of {MAX_PROMPTS}.")

    def end_position(self, train_rows: int) -> int | None:
        """Under `epochs`, how many rows the whole run trains on."""
        if self.epochs is None:
            return None
        # By its digits, since 0.07 * 100 is a little over 7 in floating point.
        return math.ceil(Fraction(str(self.epochs)) * train_rows)
