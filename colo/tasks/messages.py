"""Chat and instruction rows, in the forms in which they are published, as one kind of conversation.

The result is in the form that Hugging Face's chat templates take: messages with a `role`, a text `content`, and perhaps
`tool_calls`. OpenAI's, ShareGPT's and Alpaca's fields are translated to it.
"""

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any

from colo.data.cells import as_list, parsed_if_text
from colo.data.columns import plain_name
from colo.data.rows import Row, is_missing

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_ROLE_SYNONYMS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
# ShareGPT gives a call a turn of its own, whose text is the call in JSON.
_CALL_ROLES = ("function_call", "tool_call")


@dataclass
class Conversation:
    """What one row gives a chat template, and which of its messages are trained on."""

    messages: list[Message] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)  # the places in `messages` of the turns to train on
    sources: list[str] = field(default_factory=list)  # each message as the user knows it: "message 2 ('gpt')"
    options: dict[str, Any] = field(default_factory=dict)  # `tools`, and other variables for the template
    notes: set[str] = field(default_factory=set)  # what the log should count this row under; see `report.py`

    def add(self, message: Message, source: str, trained: bool = True) -> None:
        if trained and message["role"] == "assistant":
            self.answers.append(len(self.messages))
        self.messages.append(message)
        self.sources.append(source)


def is_conversation(row: Row) -> bool:
    """Whether a row goes through a chat template. A prompt and a completion that are plain text do not."""
    return "prompt" not in row.values or row.has_items("history") or _has_message_lists(row)


def read_conversation(row: Row) -> Conversation:
    conversation = Conversation()
    if "messages" in row.values:
        _add_messages(conversation, row, "messages", trained=True)
    elif "prompt" in row.values and _has_message_lists(row):
        _add_messages(conversation, row, "prompt", trained=False)
        _add_messages(conversation, row, "completion", trained=True)
    else:
        _add_instruction(conversation, row)
    _add_system_prompt(conversation, row)
    conversation.options = _read_options(row)
    _require_parts_of_prompt(conversation, row)
    return conversation


def answer_rows(row: Row) -> list[Row]:
    """A row with a `chosen` and a `rejected` answer as two, each with a `prompt` and a `completion`. Else just it."""
    if "chosen" not in row.values:
        return [row]
    prompt, answers = _prompt_and_answers(row)
    rows = []
    for role, answer in zip(("chosen", "rejected"), answers, strict=True):
        values = {name: value for name, value in row.values.items() if name not in ("chosen", "rejected")}
        values |= {"prompt": prompt, "completion": answer}
        names = tuple(row.column_name(role if name == "completion" else name) for name in values)
        rows.append(replace(row, values=values, column_names=names))
    return rows


def _prompt_and_answers(row: Row) -> tuple[Any, list[Any]]:
    """All as text, or all as lists of messages."""
    prompt = row.values.get("prompt")
    answers = [row.values["chosen"], row.values["rejected"]]
    if not any(map(_spells_messages, (prompt, *answers))) and not any(isinstance(each, dict) for each in answers):
        if row.has("prompt"):
            return prompt, answers
        # Each answer then starts with the prompt. It is cut at a space, which goes with the word after it.
        chosen, rejected = row.text("chosen"), row.text("rejected")
        length = os.path.commonprefix([chosen, rejected]).rfind(" ")  # noqa: RUF071
        if length <= 0:
            raise row.error("this row has no 'prompt', and its answers do not start alike. Set data.prompt_column.")
        return chosen[:length], [chosen[length:], rejected[length:]]

    chosen_turns, rejected_turns = (_as_messages(answer, "assistant") for answer in answers)
    # Many files repeat the whole conversation in both answers. What they share is then the prompt.
    shared = 0
    while shared < min(len(chosen_turns), len(rejected_turns)) - 1 and chosen_turns[shared] == rejected_turns[shared]:
        shared += 1
    turns = _as_messages(prompt, "user")
    first = _filled_fields(parsed_if_text(chosen_turns[0])) if shared else {}
    speaker = str(first.get("role", first.get("from", "assistant"))).strip().lower()
    if _ROLE_SYNONYMS.get(speaker, speaker) != "assistant":
        return chosen_turns[:shared], [chosen_turns[shared:], rejected_turns[shared:]]
    if not turns:
        raise row.error("this row has no 'prompt', and its answers do not start alike. Set data.prompt_column.")
    return turns, [chosen_turns, rejected_turns]


def _as_messages(value: Any, speaker: str) -> list[Any]:
    """A list of messages, one message, or the text of one."""
    if is_missing(value) or value == []:
        return []
    if _spells_messages(value):
        return as_list(value) or []
    return [value if isinstance(value, dict) else {"role": speaker, "content": value}]


def whole_prompt(row: Row, with_system: bool = True) -> str:
    """The prompt with the columns that belong to it, such as Alpaca's `input`, and a blank line between them."""
    prompt = row.text("prompt")
    # Some files hold a finished prompt beside the pieces that it was made from. An instruction is only ever a piece.
    may_be_finished = plain_name(row.column_name("prompt")) not in ("instruction", "input")
    parts = []
    for role in ("system", "instruction", "prompt", "input"):
        if role == "system" and not with_system:
            continue
        text = prompt if role == "prompt" else _part_of_prompt(row, role)
        is_in_prompt = role != "prompt" and may_be_finished and text.strip() in prompt
        if text and not is_in_prompt:
            parts.append(text)
    whole = "\n\n".join(parts)
    row.require_echoes_in(whole)
    return whole


def _part_of_prompt(row: Row, role: str) -> str:
    """The text of a column such as `system` or `input`, or "" if it is absent or blank."""
    value = row.values.get(role)
    if isinstance(value, list | dict):
        column = row.column_name(role)
        raise row.error(
            f"the column '{column}' is a part of the prompt, so it must be text, but it is {value!r:.60}. "
            f"Give a string, or set 'data.ignore_columns=[{column}]'."
        )
    text = row.text(role)
    return text if text.strip() else ""


def _require_parts_of_prompt(conversation: Conversation, row: Row) -> None:
    """A list of messages has no place for a column such as `input`, so it must already hold it."""
    echoes = dict(row.echoes)
    if "prompt" in row.values and _has_message_lists(row):
        for role in row.values.keys() & {"instruction", "input", "history"}:
            echoes[row.column_name(role)] = row.values[role]
    if echoes:
        replace(row, echoes=echoes).require_echoes_in("".join(message["content"] for message in conversation.messages))


def _has_message_lists(row: Row) -> bool:
    if isinstance(row.values["prompt"], list | dict):
        return True
    # Both cells must spell messages: one alone may be JSON that the model should learn to read or to write.
    return _spells_messages(row.values["prompt"]) and _spells_messages(row.values["completion"])


def _spells_messages(cell: Any) -> bool:
    items = as_list(cell)
    if not items:
        return False
    first = parsed_if_text(items[0])
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _add_instruction(conversation: Conversation, row: Row) -> None:
    """Alpaca's form: earlier exchanges in `history`, then one instruction and its output."""
    if row.has("history"):
        for number, item in enumerate(row.items("history"), 1):
            pair = as_list(item)
            source = f"item {number} of 'history'"
            if pair is None or len(pair) != 2:
                raise row.error(f"{source} must be a question and its answer, but it is {item!r:.80}.")
            conversation.add({"role": "user", "content": row.as_text(pair[0], source)}, source)
            conversation.add({"role": "assistant", "content": row.as_text(pair[1], source)}, source)
    conversation.add({"role": "user", "content": whole_prompt(row, with_system=False)}, "the prompt")
    role = "completion" if "completion" in row.values else "output"
    if answer := row.text(role):
        conversation.add({"role": "assistant", "content": answer}, f"'{row.column_name(role)}'")


def _add_system_prompt(conversation: Conversation, row: Row) -> None:
    """Puts the `system` column first, unless the messages already begin with it."""
    system = _part_of_prompt(row, "system")
    if not system or not conversation.messages:
        return
    first = conversation.messages[0]
    if first["role"] == "system" and system.strip() in first["content"]:
        return
    conversation.messages.insert(0, {"role": "system", "content": system})
    conversation.sources.insert(0, f"the column '{row.column_name('system')}'")
    conversation.answers = [place + 1 for place in conversation.answers]


def _add_messages(conversation: Conversation, row: Row, column: str, trained: bool) -> None:
    items = [parsed_if_text(item) for item in row.items(column)]
    # Arrow gives every object in a column the keys of all the others, as nulls, and they stay when the data is saved
    # again as JSON. Messages that differ in their keys have not been through that, so their nulls are meant.
    padded = len({frozenset(item) for item in items if isinstance(item, dict)}) == 1
    for number, item in enumerate(items, 1):
        fields = _filled_fields(item)
        speaker = fields.get("role", fields.get("from"))
        if not isinstance(speaker, str):
            raise row.error(f"message {number} must have a 'role' and a text 'content', but it is {item!r:.80}.")
        source = f"message {number} ({speaker.strip()!r})"
        message = _read_message(row, fields, speaker, source)
        if padded and _drop_null_arguments(message):
            conversation.notes.add("null_arguments")
        if message["role"] not in _USUAL_ROLES:
            conversation.notes.add("unknown_role")
        conversation.add(message, source, trained and _is_trained(row, message, source))


def _filled_fields(item: Any) -> dict[str, Any]:
    fields = {}
    if isinstance(item, dict):
        for name, value in item.items():
            if value is not None:
                fields[str(name).strip().lower()] = value
    return fields


def _read_message(row: Row, fields: dict[str, Any], speaker: str, source: str) -> Message:
    """Fields that colo does not know, such as `name` and `tool_call_id`, are passed on for the template to use."""
    role = speaker.strip().lower()
    message = {**fields, "role": _ROLE_SYNONYMS.get(plain_name(role), role)}
    content = fields.get("content", fields.get("value", fields.get("refusal")))
    # OpenAI's older files hold one `function_call` in place of `tool_calls`.
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if plain_name(role) in _CALL_ROLES:
        message["role"] = "assistant"
        calls, content = calls or content, None
    if calls := _read_calls(row, calls, source):
        message["tool_calls"] = calls
    elif content is None and not any(name in fields for name in REASONING_FIELDS):
        raise row.error(f"{source} must have a 'role' and a text 'content', but it is {fields!r:.80}.")
    message["content"] = _read_content(row, content, message["role"], source)
    return message


def _read_content(row: Row, content: Any, role: str, source: str) -> str:
    what = f"the content of {source}"
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(row.as_text(part["text"], what) for part in content)
    if role == "tool" and isinstance(content, list | dict):
        return row.as_text(json.dumps(content, ensure_ascii=False, default=str), what)
    return row.as_text(content, what)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("text") is None:
        return False
    # Beside an image, an empty text only fills the column.
    return part["text"] != "" or part.get("type") == "text"


def _read_calls(row: Row, calls: Any, source: str) -> list[dict[str, Any]]:
    """Each call as `{"function": {"name", "arguments"}, ...}`, or without that wrapping if the file has none."""
    if is_missing(calls):
        return []
    items = as_list(calls)
    if items is None:
        items = [calls]
    result = []
    for item in items:
        call = _filled_fields(parsed_if_text(item))
        if "function" in call:
            call["function"] = _filled_fields(parsed_if_text(call["function"]))
        function = function_of(call)
        if not isinstance(function.get("name"), str):
            raise row.error(f"a tool call in {source} must have a 'name' and 'arguments', but it is {item!r:.80}.")
        if is_missing(function.get("arguments")):
            function["arguments"] = function.pop("parameters", {})
        result.append(call)
    return result


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool call, or of a tool's definition, that holds its name."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _drop_null_arguments(message: Message) -> bool:
    """Returns whether there were any. Arguments that are a JSON string keep theirs, since Arrow cannot add to them."""
    dropped = False
    for call in message.get("tool_calls", ()):
        function = function_of(call)
        arguments = _without_nulls(function["arguments"])
        dropped = dropped or arguments != function["arguments"]
        function["arguments"] = arguments
    return dropped


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return value


def _is_trained(row: Row, message: Message, source: str) -> bool:
    """A turn may opt out: by `weight` in OpenAI's files, and by `loss` or `train` in other trainers'."""
    if message["role"] != "assistant" or message.get("loss") is False or message.get("train") is False:
        return False
    weight = message.get("weight")
    if is_missing(weight) or weight in (1, "1", "1.0"):
        return True
    if weight in (0, "0", "0.0"):
        return False
    raise row.error(f"{source} has the weight {weight!r:.20}. Give 1 to train on a turn, or 0 to keep it as context.")


def _read_options(row: Row) -> dict[str, Any]:
    """The variables that the row gives the template beside its messages."""
    options: dict[str, Any] = {}
    if row.has("chat_template_kwargs"):
        variables = parsed_if_text(row.values["chat_template_kwargs"])
        if not isinstance(variables, dict):
            raise row.error(f"'chat_template_kwargs' must be an object, but it is {variables!r:.60}.")
        options.update(_without_nulls(variables))
    for role in ("tools", "documents"):
        if row.has_items(role):
            definitions = [_with_parsed_schema(parsed_if_text(item)) for item in row.items(role)]
            # `"default": null` is the one null that a tool's schema means. Any other shows that Arrow has padded it.
            padded = not _null_keys(definitions) <= {"default"}
            options[role] = _without_nulls(definitions) if padded else definitions
    return options


def _with_parsed_schema(tool: Any) -> Any:
    """A tool's `parameters` may be JSON text, since Arrow cannot hold objects whose keys vary."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_parsed_schema(parsed_if_text(tool["function"]))}
    if "parameters" in tool:
        return tool | {"parameters": parsed_if_text(tool["parameters"])}
    return tool


def _null_keys(value: Any) -> set[str]:
    """The keys, at any depth, whose value is null."""
    keys: set[str] = set()
    if isinstance(value, dict):
        keys.update(name for name, item in value.items() if item is None)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            keys |= _null_keys(item)
    return keys
