"""Progress in the terminal: a bar with an ETA, or plain lines when the output goes to a file."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

from tqdm import tqdm


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._first: tuple[int, float] | None = None
        self._bar: tqdm | None = None

    def advance(self, step: int) -> None:
        if self._first is None:
            # The first step is slow and comes after start-up, so the ETA counts from its end.
            self._first = step, time.monotonic()
            if sys.stdout.isatty():
                layout = "step {n_fmt}/{total_fmt} |{bar}| eta {remaining}{postfix}"
                self._bar = tqdm(
                    total=self._steps, initial=step, file=sys.stdout, dynamic_ncols=True, bar_format=layout
                )
        elif self._bar is not None:
            self._bar.update(step - self._bar.n)

    def show(self, row: dict[str, Any]) -> None:
        step = f"step {row['step']:>{len(str(self._steps))}}/{self._steps}"
        validation = "".join(f"  {key} {value:.4f}" for key, value in row.items() if key.startswith("val_"))
        if "loss" not in row:
            self.say(step + validation)
        elif self._bar is not None:
            self._bar.set_postfix_str(f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tok/s")
            if validation:
                self.say(f"{step}  loss {row['loss']:.4f}{validation}")
        else:
            rate = f"  lr {row['lr']:.2e}" if "lr" in row else ""
            self.say(
                f"{step}  loss {row['loss']:.4f}  grad_norm {row.get('grad_norm', math.inf):.3g}{rate}  "
                f"{row['step_s']:.3f} s/step  {row['tokens_per_s']:,.0f} tok/s{validation}{self._eta(row['step'])}"
            )

    def say(self, text: str) -> None:
        # A sample may hold characters that the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "replace").decode(encoding), file=sys.stdout, nolock=True)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _eta(self, step: int) -> str:
        if self._first is None or not self._first[0] < step < self._steps:
            return ""
        first_step, first_time = self._first
        seconds = (time.monotonic() - first_time) / (step - first_step) * (self._steps - step)
        return f"  eta {tqdm.format_interval(seconds)}"
