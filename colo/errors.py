"""The one exception that means "the user can fix this"."""

import traceback


class ColoError(Exception):
    """A mistake in the user's config, model or data. The message names the cause and the cure."""


def place_in_own_code(error: BaseException) -> str:
    """Such as " at model.py:12": the last line outside torch and colo that the error came through, if there is one."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "colo", "contextlib") and not frame.f_code.co_filename.startswith("<eval"):
            place = f" at {frame.f_code.co_filename}:{line}"
    return place
