"""Finds the assistant's turns in the text that a chat template writes, and checks that nothing was left out.

A turn starts where the model would start to write, which is the end of the generation prompt for the messages before
it. It ends where the text would end if it were the last turn. Both are found by rendering the first few messages alone,
and following that rendering into the whole one by its tracers (see `tracers.py`).
"""

import re
from dataclasses import dataclass, field

from colo.data.rows import Row
from colo.errors import ColoError
from colo.tasks.chat_template import ChatTemplate, Unwritable
from colo.tasks.messages import Conversation, Message, function_of
from colo.tasks.tracers import Rendering, Tracer, place_tracers, with_tracers

_PLACEHOLDER = "\ue000"
_SPACE = re.compile(r"\s*")
_CURE = "Remove it, or set data.chat_template to a template that writes it."


@dataclass
class Transcript:
    """A conversation as the model sees it."""

    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # each trained turn's (start, end) in `text`
    stop_markers: set[str] = field(default_factory=set)  # the special tokens that end those turns


def transcribe(row: Row, conversation: Conversation, template: ChatTemplate) -> Transcript:
    try:
        return _Transcriber(row, conversation, template).run()
    except Unwritable as error:
        raise row.error(
            f"the chat template refuses these messages: {error}. Mend the row, or set data.chat_template."
        ) from None


class _Transcriber:
    """The work on one conversation."""

    def __init__(self, row: Row, conversation: Conversation, template: ChatTemplate) -> None:
        self.row, self.conversation, self.template = row, conversation, template
        conversation.options = template.fit_tools(conversation.options)
        self.habits = template.habits(conversation.options)
        self.messages = [self._fit_calls(index) for index in range(len(conversation.messages))]
        self.transcript = Transcript(template.render(self.messages, conversation.options))
        self.tracers = place_tracers(self.messages)
        if not self._use_tracers(self.tracers):
            self._drop_disturbing_tracers()

    def run(self) -> Transcript:
        self._require_options_written()
        self._require_messages_written()
        for index in self.conversation.answers:
            start = self._find_start(index)
            end = self._find_end(index, start)
            self._require_only_this_turn(index, start, end)
            self.transcript.spans.append((start, end))
        return self.transcript

    def _fit_calls(self, index: int) -> Message:
        message = self.conversation.messages[index]
        if "tool_calls" not in message:
            return message
        fitted = self.template.fit_calls(message, self.conversation.options)
        if fitted is None:
            raise self._left_out(f"the tool call in {self.conversation.sources[index]}")
        return fitted

    def _render(self, traced: list[Message], prompt: bool = False) -> Rendering:
        return Rendering.of(self.template.render(traced, self.conversation.options, prompt))

    def _use_tracers(self, tracers: list[Tracer]) -> bool:
        """Renders the whole conversation with them. Returns whether they leave its text as it is."""
        self.traced = with_tracers(self.messages, tracers)
        try:
            self.whole = self._render(self.traced)
        except Unwritable:
            return False
        return self.whole.text == self.transcript.text

    def _drop_disturbing_tracers(self) -> None:
        """For a template that acts on what a text says. That it does so shows that it has read the text."""
        kept: list[Tracer] = []
        for tracer in self.tracers:
            if self._use_tracers([*kept, tracer]):
                kept.append(tracer)
        self.tracers = kept
        self._use_tracers(kept)

    def _as_last_turn(self, index: int) -> Rendering:
        if index == len(self.messages) - 1:
            return self.whole
        return self._render(self.traced[: index + 1])

    # What did not reach the text.

    def _left_out(self, what: str) -> ColoError:
        return self.row.error(f"the chat template leaves out {what}, so the model would never see it. {_CURE}")

    def _require_options_written(self) -> None:
        options = self.conversation.options
        for role in options.keys() & {"tools", "documents"}:
            others = {name: value for name, value in options.items() if name != role}
            try:
                without = self.template.render(self.messages, others)
            except Unwritable:
                continue
            if without == self.transcript.text or not self._names_every_tool():
                column = self.row.column_name(role)
                raise self.row.error(
                    f"the chat template leaves out the column '{column}', so the model would never see it. Set "
                    f"data.chat_template to a template that writes it, or 'data.ignore_columns=[{column}]'."
                )

    def _names_every_tool(self) -> bool:
        for tool in self.conversation.options.get("tools", ()):
            name = function_of(tool).get("name") if isinstance(tool, dict) else None
            if isinstance(name, str) and name not in self.transcript.text:
                return False
        return True

    def _require_messages_written(self) -> None:
        for tracer in self.tracers:
            if tracer.number in self.whole.places:
                continue
            if self._is_dropped_as_history(tracer):
                self.conversation.notes.add("reasoning_dropped")
                continue
            source = self.conversation.sources[tracer.message]
            if tracer.call is not None:
                raise self._left_out(f"tool call {tracer.call + 1} in {source}")
            if tracer.field != "content":
                raise self._left_out(f"the '{tracer.field}' of {source}")
            text = self.messages[tracer.message]["content"]
            raise self._left_out(f"the text {text!r:.40} of {source}, or a part of it")

    def _is_dropped_as_history(self, tracer: Tracer) -> bool:
        """Reasoning models are meant to see an earlier turn without its reasoning, and their templates remove it."""
        if self.messages[tracer.message]["role"] != "assistant" or tracer.call is not None:
            return False
        turn_is_kept = bool(self._places_of(tracer.message))
        return turn_is_kept and tracer.number in self._as_last_turn(tracer.message).places

    def _places_of(self, index: int) -> list[int]:
        """Where the tracers of one message first come out."""
        numbers = [tracer.number for tracer in self.tracers if tracer.message == index]
        return [self.whole.places[number][0] for number in numbers if number in self.whole.places]

    # Where a turn is.

    def _find_start(self, index: int) -> int:
        earlier = self.traced[:index]
        if earlier and self.habits.has_generation_prompt:
            start, prompt_is_there = self.whole.follow(self._render(earlier, prompt=True))
            if prompt_is_there:
                return start
        # There is no prompt, or this turn's header differs from it. See what comes before a stand-in for the turn.
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        # Replies to a call make no sense without the call.
        later = [] if "tool_calls" in self.messages[index] else self.traced[index + 1 :]
        text = self.template.render([*earlier, stand_in, *later], self.conversation.options)
        start, _ = self.whole.follow(Rendering.of(text.rpartition(_PLACEHOLDER)[0]))
        return start

    def _find_end(self, index: int, start: int) -> int:
        """Also notes the token that ends the turn."""
        as_last = self._as_last_turn(index)
        closed = Rendering(as_last.text.removesuffix(self.habits.trailer).rstrip(), as_last.places)
        end, closing_is_there = self.whole.follow(closed)
        end = max(start, end)
        is_last = index == len(self.messages) - 1

        if self.habits.closes_turns:
            if marker := self._marker_at_end(closed.text):
                self.transcript.stop_markers.add(marker)
            else:
                self.conversation.notes.add("no_stop_token")
            if is_last and self.habits.trailer.strip() == self.template.end_of_text:
                return len(self.transcript.text.rstrip())
            if closing_is_there:
                return end
        elif is_last:
            self._close_last_turn(index, end)

        # What ends this turn is written only once another follows it.
        following = self._marker_after(self.transcript.text, end)
        if following is None:
            self.conversation.notes.add("no_stop_token")
            return end
        if following[0] not in self.habits.inner_markers:
            self.transcript.stop_markers.add(following[0])
        return following.end()

    def _close_last_turn(self, index: int, end: int) -> None:
        """Adds the token that would end the turn if the conversation went on, or else the end-of-text token."""
        role = "tool" if "tool_calls" in self.messages[index] else "user"
        try:
            longer = self._render([*self.traced, {"role": role, "content": _PLACEHOLDER}])
        except Unwritable:
            longer = self.whole
        place, _ = longer.follow(Rendering(self.whole.text[:end], self.whole.places))
        if marker := self._marker_after(longer.text, place):
            self.transcript.text = self.transcript.text[:end] + longer.text[place : marker.end()]
        elif self.template.end_of_text:
            self.transcript.text = self.transcript.text[:end] + self.template.end_of_text

    def _marker_after(self, text: str, place: int) -> re.Match[str] | None:
        space = _SPACE.match(text, place)
        return self.template.marker.match(text, space.end() if space else place)

    def _marker_at_end(self, text: str) -> str | None:
        for marker in self.template.marker.finditer(text, max(0, len(text) - 256)):
            if marker.end() == len(text):
                return marker[0]
        return None

    def _require_only_this_turn(self, index: int, start: int, end: int) -> None:
        """The span must hold all of this message and nothing of any other."""
        for tracer in self.tracers:
            places = self.whole.places.get(tracer.number)
            if places and (tracer.message == index) != (start < places[0] <= end):
                raise self.row.error(
                    f"{self.conversation.sources[index]} cannot be told from its neighbours in what the chat template "
                    "writes. Set data.chat_template, or give this row as 'prompt' and 'completion' text."
                )
