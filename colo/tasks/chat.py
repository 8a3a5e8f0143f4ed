"""Conversations as ids, with the assistant's turns marked."""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from colo.data.rows import Row
from colo.data.tokenizer import Pretrained, Tokenizer
from colo.tasks.encode import end_of_text

# For a tokenizer with no template of its own. `_plain` makes the same text, and the export carries this.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '\\n') if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
Message = dict[str, Any]


def has_message_lists(row: Row) -> bool:
    """Whether a row's prompt and completion are lists of messages, which a table's cells spell in JSON."""
    return isinstance(row.values["prompt"], list) or all(
        _spells_messages(row.values[role]) for role in ("prompt", "completion")
    )


def _spells_messages(cell: Any) -> bool:
    try:
        first = json.loads(cell)[0] if isinstance(cell, str) and cell.lstrip().startswith("[") else None
    except (ValueError, IndexError, RecursionError):
        return False
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def read_messages(row: Row, column: str) -> list[Message]:
    messages = []
    for number, item in enumerate(row.items(column), 1):
        fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(role, str) or not (isinstance(content, str) or fields.get("tool_calls")):
            raise row.error(f"message {number} must have a 'role' and a text 'content', but it is {item!r:.80}.")
        role = role.strip().lower()
        rest = {key: value for key, value in fields.items() if value is not None}
        text = Row(row.where, row.kind, {"content": content}).text("content")
        messages.append({**rest, "role": _ROLES.get(role, role), "content": text})
    return messages


def encode_chat(row: Row, messages: list[Message], start: int, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which of them belong to the assistant's turns from message `start` on."""
    answers = [i for i, message in enumerate(messages) if i >= start and message["role"] == "assistant"]
    if not answers:
        return np.zeros(0, np.int32), np.zeros(0, bool)
    if not (isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template):
        return _plain(row, messages, answers, tokenizer)
    text, spans = _render(row, messages, answers, tokenizer)
    if located := tokenizer.encode_with_spans(text):
        ids, places = located
        marked = np.zeros(len(ids), bool)
        for begin, end in spans:
            marked |= (places[:, 0] < end) & (np.maximum(places[:, 1], places[:, 0] + 1) > begin)
        return ids, marked
    cuts = [0, *(edge for span in spans for edge in span), len(text)]
    parts = tokenizer.encode([text[begin:end] for begin, end in pairwise(cuts)])
    return np.concatenate(parts), np.concatenate([np.full(len(part), i % 2 == 1) for i, part in enumerate(parts)])


def _plain(
    row: Row, messages: list[Message], answers: list[int], tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    ids = list(tokenizer.prefix)
    marked = [False] * len(ids)
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            raise row.error("tool calls need a chat template, and this tokenizer has none. Use a chat model's.")
        speaks = message["role"] == "assistant"
        label, body = tokenizer.encode([message["role"] + ":\n", message["content"] + ("" if speaks else "\n")])
        turn = body.tolist() + (end_of_text(tokenizer) if speaks else [])
        ids += label.tolist() + turn
        marked += [False] * len(label) + [index in answers] * len(turn)
    return np.array(ids), np.array(marked)


def _render(
    row: Row, messages: list[Message], answers: list[int], tokenizer: Pretrained
) -> tuple[str, list[tuple[int, int]]]:
    """The conversation's text, and the span of each answer with the token that ends its turn."""
    from jinja2 import TemplateError

    tools = row.items("tools") if row.values.get("tools") else None
    loaded = tokenizer.as_transformers()

    def render(turns: list[Message], prompt: bool = False) -> str:
        try:
            return loaded.apply_chat_template(turns, tools=tools, tokenize=False, add_generation_prompt=prompt)
        except (TemplateError, TypeError, ValueError) as error:
            raise row.error(f"the model's chat template refuses these messages: {error}") from None

    text = render(messages)
    spans = []
    for index in answers:
        before = render(messages[:index], prompt=True) if index else None
        through = render(messages[: index + 1])
        # Without a generation prompt, `before` would stop short of the turn's header, which is no part of the answer.
        if before and text.startswith(through) and through.startswith(before) and before != render(messages[:index]):
            spans.append((len(before), len(through.rstrip())))
            continue
        # Some templates write a turn differently once it is no longer the last. Find it by changing its content.
        other = render([*messages[:index], {**messages[index], "content": "\ue000"}, *messages[index + 1 :]])
        opening, found, closing = other.partition("\ue000")
        if not (found and text.startswith(opening) and text.endswith(closing)):
            raise row.error(
                f"message {index + 1} cannot be found in what the chat template writes. Give this row as "
                "'prompt' and 'completion' text."
            )
        gap = len(closing) - len(closing.lstrip())
        enders = [token for token in loaded.get_added_vocab() if closing.startswith(token, gap)]
        spans.append((len(opening), len(text) - len(closing) + max((gap + len(token) for token in enders), default=0)))
    return text, spans
