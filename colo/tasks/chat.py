"""Conversations as token ids, with the assistant's turns marked as the targets.

`messages.py` reads a row as a conversation, `turns.py` finds the turns in the template's text, and this file turns that
text into ids.
"""

from itertools import pairwise

import numpy as np

from colo.data.rows import Row
from colo.data.tokenizer import Tokenizer
from colo.tasks.base import Tally
from colo.tasks.chat_template import ChatTemplate
from colo.tasks.encode import end_of_text
from colo.tasks.messages import REASONING_FIELDS, Conversation, read_conversation
from colo.tasks.turns import Transcript, transcribe

# For a tokenizer with no template of its own. `_encode_plainly` makes the same text, and the export carries this.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '\\n') if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


class ChatEncoder:
    """Encodes the conversations of one source, and notes in `tally` what it meets."""

    def __init__(self, tokenizer: Tokenizer, tally: Tally) -> None:
        self._tokenizer, self._tally = tokenizer, tally
        self._template: ChatTemplate | None = None
        if tokenizer.has_chat_template:
            self._markers = tokenizer.markers()
            self._template = ChatTemplate(tokenizer.as_transformers(), list(self._markers))

    def encode(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        """The row's ids, and for each whether it is a target."""
        conversation = read_conversation(row)
        if not conversation.answers:
            ids, is_target = np.zeros(0, np.int32), np.zeros(0, bool)
        elif self._template is None:
            ids, is_target = self._encode_plainly(row, conversation)
        else:
            transcript = transcribe(row, conversation, self._template)
            self._tally.stop_token_ids.update(self._markers[marker] for marker in transcript.stop_markers)
            ids, is_target = self._encode_transcript(row, transcript)
        for fate in conversation.notes:
            self._tally.note(fate, row)
        return ids, is_target

    def _encode_transcript(self, row: Row, transcript: Transcript) -> tuple[np.ndarray, np.ndarray]:
        text = row.as_text(transcript.text, "the conversation")
        if located := self._tokenizer.encode_with_spans(text):
            ids, places = located
            # A token is a target if it overlaps a turn. Some tokenizers give a space no width, so each counts as one.
            starts, ends = places[:, 0], np.maximum(places[:, 1], places[:, 0] + 1)
            is_target = np.zeros(len(ids), bool)
            for start, end in transcript.spans:
                is_target |= (starts < end) & (ends > start)
            return ids, is_target

        # This tokenizer cannot say where its tokens lie, so context and turns, which alternate, are encoded apart.
        cuts = [0]
        for span in transcript.spans:
            cuts += span
        pieces = self._tokenizer.encode([text[start:end] for start, end in pairwise([*cuts, len(text)])])
        marks = [np.full(len(piece), number % 2 == 1) for number, piece in enumerate(pieces)]
        return np.concatenate(pieces), np.concatenate(marks)

    def _encode_plainly(self, row: Row, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        _require_only_text(row, conversation)
        tokenizer = self._tokenizer
        ids = list(tokenizer.prefix)
        is_target = [False] * len(ids)
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                header, body = tokenizer.encode(["assistant:\n", message["content"]])
                turn = body.tolist() + end_of_text(tokenizer)
            else:
                header, body = tokenizer.encode([message["role"] + ":\n", message["content"] + "\n"])
                turn = body.tolist()
            ids += header.tolist() + turn
            is_target += [False] * len(header) + [index in conversation.answers] * len(turn)
        if tokenizer.eos_id is not None:
            self._tally.stop_token_ids.add(tokenizer.eos_id)
        return np.array(ids), np.array(is_target)


def _require_only_text(row: Row, conversation: Conversation) -> None:
    """The plain template has a place for nothing but roles and their texts."""
    require_no_template_columns(row)
    for message, source in zip(conversation.messages, conversation.sources, strict=True):
        for name in ("tool_calls", *REASONING_FIELDS):
            if message.get(name):
                raise row.error(
                    f"the '{name}' of {source} need a chat template, and this tokenizer has none. "
                    "Use a chat model's tokenizer, or set data.chat_template."
                )


def require_no_template_columns(row: Row) -> None:
    """For a row that goes through no chat template, refuses the columns that only a template can write."""
    for role in ("tools", "documents"):
        if row.has_items(role):
            column = row.column_name(role)
            raise row.error(
                f"the column '{column}' can reach the model only through a chat template, and this row goes through "
                "none. Set data.chat_template to a template's file, or to `model` for the tokenizer's own; or set "
                f"'data.ignore_columns=[{column}]'."
            )
