"""Progress in the terminal: a bar with an ETA, or plain lines when the output goes to a file."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

from tqdm import tqdm

_BAR_FORMAT = "step {n_fmt}/{total_fmt} |{bar}| eta {remaining}{postfix}"
# The keys of a row that colo itself fills. Any other is a figure that the model returns.
_OWN_KEYS = {
    *("step", "loss", "mean_loss", "perplexity", "grad_norm", "lr", "loss_scale", "tokens", "epoch"),
    *("step_s", "tokens_per_s", "mfu", "bubble", "peak_memory_mib"),
}


class Progress:
    """What rank 0 prints during a run of `steps` steps. A run that only evaluates has None."""

    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        # This process's first step is slow and comes after start-up, so the ETA counts from its end.
        self._first_step: int | None = None
        self._first_step_ended = 0.0
        self._bar: tqdm | None = None  # only on a terminal

    def advance(self, step: int) -> None:
        """Call after every step."""
        if self._first_step is None:
            self._first_step = step
            self._first_step_ended = time.monotonic()
            if sys.stdout.isatty():
                self._bar = tqdm(
                    total=self._steps, initial=step, file=sys.stdout, dynamic_ncols=True, bar_format=_BAR_FORMAT
                )
        elif self._bar is not None:
            self._bar.update(step - self._bar.n)

    def show(self, row: dict[str, Any]) -> None:
        """Show a row of metrics. An evaluation always gets a line of its own, which stays above the bar."""
        step = f"step {row['step']}"
        if self._steps is not None:
            step = f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"
        validation = ""
        for key, value in row.items():
            if key.startswith("val_") and value is not None:
                validation += f"  {key} {_number(value)}"

        is_evaluation_only = "loss" not in row
        if is_evaluation_only:
            self.say(step + validation)
        elif self._bar is None:
            self.say(f"{step}  {_training_figures(row)}{validation}{self._eta(row['step'])}")
        else:
            self._bar.set_postfix_str(", ".join([*_losses(row), f"{row['tokens_per_s']:,.0f} tok/s"]))
            if validation:
                self.say(f"{step}  {'  '.join(_losses(row))}{validation}")

    def say(self, text: str) -> None:
        """Print a line without breaking the bar."""
        # A sample may hold characters that the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "replace").decode(encoding), file=sys.stdout, nolock=True)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _eta(self, step: int) -> str:
        if self._first_step is None or self._steps is None or not self._first_step < step < self._steps:
            return ""
        step_s = (time.monotonic() - self._first_step_ended) / (step - self._first_step)
        return f"  eta {tqdm.format_interval(step_s * (self._steps - step))}"


def _number(value: float) -> str:
    """Four decimals, unless that would be a screenful, as a perplexity may be."""
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3e}"


def _losses(row: dict[str, Any]) -> list[str]:
    """The step's loss, and the mean since the last line if that is of more steps than this one."""
    figures = [f"loss {_number(row['loss'])}"]
    mean = row.get("mean_loss")
    if mean is not None and _number(mean) != _number(row["loss"]):
        figures.append(f"mean_loss {_number(mean)}")
    return figures


def _training_figures(row: dict[str, Any]) -> str:
    figures = _losses(row)
    for key, value in row.items():
        if key not in _OWN_KEYS and not key.startswith(("val_", "lr/")) and value is not None:
            figures.append(f"{key} {value:.4g}")
    # A step that overflowed under fp16 has no finite norm, and its row has none.
    figures.append(f"grad_norm {row.get('grad_norm', math.inf):.3g}")
    if "lr" in row:
        figures.append(f"lr {row['lr']:.2e}")
    figures.append(f"{row['step_s']:.3f} s/step")
    figures.append(f"{row['tokens_per_s']:,.0f} tok/s")
    return "  ".join(figures)
