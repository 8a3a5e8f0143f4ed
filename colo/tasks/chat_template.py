"""Runs a tokenizer's chat template, and finds out its habits by giving it a few made-up conversations.

Templates differ in how they end a turn and in how they want a tool call. None says so, and no list of models could.
"""

import json
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

from colo.tasks.messages import REASONING_FIELDS, Message, function_of
from colo.tasks.tracers import shared_length

# The texts of the made-up conversations. No template writes these by itself.
_QUESTION, _ANSWER, _THOUGHT, _SECOND_QUESTION, _SECOND_ANSWER = (f"\ue000{name}\ue000" for name in "abcde")
_TOOL, _ARGUMENT = "made_up_tool", "made_up_value"


class Unwritable(Exception):
    """The template raised an error for these messages, or they hold something that it cannot be given."""


@dataclass(frozen=True)
class Habits:
    """How a template opens and closes the assistant's turn."""

    # Whether `add_generation_prompt` writes the turn's header. Some have the header in the user's turn.
    has_generation_prompt: bool = False
    # Whether the last turn is closed. If not, it is the next speaker's marker that ends a turn.
    closes_turns: bool = True
    # What follows the end of the last turn and is no part of it, such as a header for the next.
    trailer: str = ""
    # Markers that part a turn's reasoning from its answer. Generation must not stop at them.
    inner_markers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _CallStyle:
    """One of the ways in which templates want a tool call."""

    nested: bool  # the name and the arguments are under "function"
    text_arguments: bool  # the arguments are a JSON string
    null_content: bool  # a turn that only calls has None for its content

    def apply(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            function = dict(function_of(call))
            function["arguments"] = self._arguments(function["arguments"])
            rest = {name: value for name, value in call.items() if name != "function"}
            if not self.nested:
                calls.append(rest | function)
            elif "function" in call:
                calls.append(call | {"function": function})
            else:
                calls.append({"type": "function", **rest, "function": function})
        content = None if self.null_content and not message["content"] else message["content"]
        return message | {"content": content, "tool_calls": calls}

    def _arguments(self, arguments: Any) -> Any:
        if self.text_arguments:
            return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        # A tool such as a code interpreter takes a bare string.
        if not isinstance(arguments, str) or not arguments.lstrip().startswith(("{", "[")):
            return arguments
        try:
            return json.loads(arguments, strict=False)
        except (ValueError, RecursionError) as error:
            raise Unwritable(f"a tool call's arguments, {arguments!r:.60}, are not valid JSON ({error})") from None


class ChatTemplate:
    """`tokenizer` is a Hugging Face tokenizer with a template. `markers` are the texts of its special tokens."""

    def __init__(self, tokenizer: Any, markers: list[str]) -> None:
        self._tokenizer = tokenizer
        self.end_of_text: str | None = tokenizer.eos_token
        # The longest first, since one marker may begin with another. With no markers, this matches nothing.
        self.marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        # A tokenizer may hold a second template for rows with tools, so what is learnt is kept for each.
        self._habits: dict[bool, Habits] = {}
        self._call_styles: dict[tuple[bool, bool, bool], _CallStyle | None] = {}
        self._wants_parts = False  # while that is found out
        self._wants_parts = self._learn_wants_parts()

    def render(self, messages: list[Message], options: dict[str, Any], prompt: bool = False) -> str:
        """The messages as text. With `prompt`, it goes on to where the assistant would start to write."""
        settings = options | {"tokenize": False, "add_generation_prompt": prompt}
        if self._wants_parts:
            messages = [_with_content_in_parts(message) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, **settings)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unwritable(str(error)) from None

    def habits(self, options: dict[str, Any]) -> Habits:
        key = "tools" in options
        if key not in self._habits:
            self._habits[key] = self._learn_habits(options)
        return self._habits[key]

    def fit_tools(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options with each tool's definition under "function", if the template takes it in no other way."""
        tools = options.get("tools", ())
        if not tools or not all(isinstance(tool, dict) and "function" not in tool for tool in tools):
            return options
        if self._writes([_message("user", _QUESTION)], options, str(tools[0].get("name"))):
            return options
        return options | {"tools": [{"type": "function", "function": tool} for tool in tools]}

    def fit_calls(self, message: Message, options: dict[str, Any]) -> Message | None:
        """The message with its tool calls as this template wants them, or None if it never writes a call."""
        call = message["tool_calls"][0]
        nested, as_text = "function" in call, isinstance(function_of(call)["arguments"], str)
        key = ("tools" in options, nested, as_text)
        if key not in self._call_styles:
            self._call_styles[key] = self._learn_call_style(options, nested, as_text)
        style = self._call_styles[key]
        return style.apply(message) if style else None

    def _writes(self, messages: list[Message], options: dict[str, Any], text: str) -> bool:
        try:
            return text in self.render(messages, options)
        except Unwritable:
            return False

    def _learn_wants_parts(self) -> bool:
        """Some templates of models that also see images take a message's content only as a list of parts."""
        question = _message("user", _QUESTION)
        if self._writes([question], {}, _QUESTION):
            return False
        return self._writes([_with_content_in_parts(question)], {}, _QUESTION)

    def _learn_habits(self, options: dict[str, Any]) -> Habits:
        question, answer = _message("user", _QUESTION), _message("assistant", _ANSWER)
        second_exchange = [_message("user", _SECOND_QUESTION), _message("assistant", _SECOND_ANSWER)]
        try:
            has_prompt = self.render([question], options, prompt=True) != self.render([question], options)
            # What follows an answer, when it is the last turn and when it is not.
            as_last = self.render([question, answer], options).partition(_ANSWER)[2]
        except Unwritable:
            return Habits()
        try:
            longer = self.render([question, answer, *second_exchange], options)
            in_middle = longer.partition(_ANSWER)[2].partition(_SECOND_QUESTION)[0]
        except Unwritable:
            in_middle = as_last
        trailer = self._find_trailer(as_last, in_middle)
        return Habits(has_prompt, bool(as_last.strip()), trailer, self._find_inner_markers(options))

    def _find_trailer(self, as_last: str, in_middle: str) -> str:
        closing = as_last[: shared_length(as_last, in_middle)]
        rest = as_last[len(closing) :]
        if not closing.strip():
            return ""  # the last turn has an ending of its own
        if rest.strip() in ("", self.end_of_text):
            return rest
        # The template always opens one more turn, and the start of that header is in `closing` too.
        markers = list(self.marker.finditer(closing))
        ends_of_text = [marker for marker in markers if marker[0] == self.end_of_text]
        if not markers:
            return rest
        return as_last[(ends_of_text or markers)[0].end() :]

    def _find_inner_markers(self, options: dict[str, Any]) -> frozenset[str]:
        answer = _message("assistant", _ANSWER) | dict.fromkeys(REASONING_FIELDS, _THOUGHT)
        try:
            text = self.render([_message("user", _QUESTION), answer], options)
        except Unwritable:
            return frozenset()
        between = text.partition(_THOUGHT)[2].partition(_ANSWER)[0]
        return frozenset(self.marker.findall(between))

    def _learn_call_style(self, options: dict[str, Any], nested: bool, as_text: bool) -> _CallStyle | None:
        """The first style in which a call comes out whole, trying first those nearest to how the file has it."""
        arguments = {"key": _ARGUMENT}
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _TOOL, "arguments": arguments}}
        answer = _message("assistant", "") | {"tool_calls": [call]}
        refusal = None
        for choices in product((nested, not nested), (False, True), (False, True)):
            style = _CallStyle(*choices)
            try:
                text = self.render([_message("user", _QUESTION), style.apply(answer)], options)
            except Unwritable as error:
                refusal = error
                continue
            refusal = None
            # A template that prints the arguments as they come would turn the file's JSON into a Python dict.
            spoils_json = as_text and repr(arguments) in text
            if _TOOL in text and _ARGUMENT in text and not spoils_json:
                return style
        if refusal:
            # It may only dislike the made-up call, so let it judge the real ones.
            return _CallStyle(nested, text_arguments=False, null_content=False)
        return None


def _with_content_in_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
