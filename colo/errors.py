"""The one exception that means "the user can fix this"."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class ColoError(Exception):
    """A mistake in the user's config, model or data. The message names the cause and the cure."""


def place_in_own_code(error: BaseException) -> str:
    """Such as " at model.py:12": the last line outside torch and colo that the error came through, if there is one."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = _package_of(frame)
        if package not in ("torch", "colo", "contextlib") and not frame.f_code.co_filename.startswith("<eval"):
            place = f" at {frame.f_code.co_filename}:{line}"
    return place


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Around a call of the user's own code. Its error becomes a `ColoError` that starts with their traceback."""
    try:
        yield
    except ColoError:
        raise
    except Exception as error:
        trace = error.__traceback__
        # From the first frame that is theirs.
        while trace and trace.tb_next and _package_of(trace.tb_frame) in ("colo", "contextlib", "hydra"):
            trace = trace.tb_next
        shown = "".join(traceback.format_exception(type(error), error, trace))
        raise ColoError(f"{shown}This was raised by {what}.") from None


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
