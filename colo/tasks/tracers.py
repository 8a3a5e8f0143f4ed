"""Follows the parts of a conversation through a chat template.

A template is a program, and may move, rewrite or drop anything. So a copy of the conversation is rendered with a
*tracer*, a number that occurs nowhere else, inside each text. Where a tracer comes out is where that text went, and a
text whose tracer does not come out never reaches the model. Digits pass unharmed through escaping and changes of case.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from colo.tasks.messages import REASONING_FIELDS, Message, function_of

_PREFIX = "80417395261"
_TRACER = re.compile(_PREFIX + r"(\d{7})")
# Templates look for tags such as </think> in a text, so a tracer goes after a word that is outside any tag.
_THROUGH_FIRST_WORD = re.compile(r"(?:<[^<>]{0,64}>|\W)*+\w+")
_AFTER_LAST_WORD_REVERSED = re.compile(r"(?:>[^<>]{0,64}<|\W)*+")
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_REST_OF_TAG = re.compile(r"[^\s<>\[\]]*[>\]]")


@dataclass(frozen=True)
class Tracer:
    """A place in one text of one message."""

    number: int
    message: int
    field: str  # a key of the message, or "name" for the name of a tool call
    offset: int
    call: int | None = None


def place_tracers(messages: Sequence[Message]) -> list[Tracer]:
    """One after the first word of each text and one after its last, since a template may keep only a part."""
    tracers: list[Tracer] = []
    for index, message in enumerate(messages):
        for field in (*REASONING_FIELDS, "content"):
            text = message.get(field)
            if isinstance(text, str) and text.strip():
                for offset in _offsets_in(text):
                    tracers.append(Tracer(len(tracers), index, field, offset))
        for place, call in enumerate(message.get("tool_calls", ())):
            tracers.append(Tracer(len(tracers), index, "name", len(function_of(call)["name"]), place))
    return tracers


def _offsets_in(text: str) -> list[int]:
    first_word = _THROUGH_FIRST_WORD.match(text)
    after_last_word = _AFTER_LAST_WORD_REVERSED.match(text[::-1])
    if first_word is None or after_last_word is None:
        return [len(text.rstrip())]
    last = len(text) - after_last_word.end()
    return [first_word.end(), last] if last > first_word.end() else [first_word.end()]


def with_tracers(messages: Sequence[Message], tracers: Sequence[Tracer]) -> list[Message]:
    """A copy of the messages with the tracers written in."""
    copies = [_copy(message) for message in messages]
    # From the last to the first, so that one insertion does not move the place of the next.
    for tracer in reversed(tracers):
        holder = copies[tracer.message]
        if tracer.call is not None:
            holder = function_of(holder["tool_calls"][tracer.call])
        text = holder[tracer.field]
        holder[tracer.field] = f"{text[: tracer.offset]}{_PREFIX}{tracer.number:07}{text[tracer.offset :]}"
    return copies


def _copy(message: Message) -> Message:
    """Deep enough for a call's name to be changed."""
    if "tool_calls" not in message:
        return dict(message)
    calls = [dict(call) for call in message["tool_calls"]]
    for call in calls:
        if "function" in call:
            call["function"] = dict(call["function"])
    return {**message, "tool_calls": calls}


@dataclass(frozen=True)
class Rendering:
    """What a template wrote, with the tracers taken out again."""

    text: str
    places: dict[int, list[int]]  # where in `text` each tracer was, by its number

    @classmethod
    def of(cls, traced_text: str) -> "Rendering":
        places: dict[int, list[int]] = {}
        removed = 0
        for found in _TRACER.finditer(traced_text):
            places.setdefault(int(found[1]), []).append(found.start() - removed)
            removed += len(found[0])
        return cls(_TRACER.sub("", traced_text), places)

    def follow(self, part: "Rendering") -> tuple[int, bool]:
        """Where `part`, a rendering of the first few messages, stops agreeing with this one, and if that is its end.

        They are compared from the last tracer that both hold, because earlier turns may be written differently.
        """
        own_start = part_start = 0
        for number, places in part.places.items():
            # A template may write one text several times, such as a tool's name in the call and in the reply.
            for part_place, own_place in zip(places, self.places.get(number, ()), strict=False):
                if part_place >= part_start:
                    part_start, own_start = part_place, own_place
        rest = part.text[part_start:]
        length = shared_length(rest, self.text[own_start : own_start + len(rest) + 64])
        return own_start + length, length == len(rest)


def shared_length(first: str, second: str) -> int:
    """How long a start two texts share. Of `<|end|>` and `<|return|>` they share nothing, since a tag is one thing."""
    if second.startswith(first):
        return len(first)
    shared = os.path.commonprefix([first, second])  # noqa: RUF071 (these are texts, not paths)
    open_tag = _OPEN_TAG.search(shared)
    if open_tag and _REST_OF_TAG.match(first, len(shared)):
        return open_tag.start()
    return len(shared)
