"""Language modelling: the next token, masked tokens, and one text from another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xxhash
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Encoding
from colo.data.rows import Form, Row
from colo.errors import ColoError
from colo.tasks import encode
from colo.tasks.base import Batch, Tally, Task, logits_of, pad, tokenizer_of
from colo.tasks.chat import ChatEncoder, require_no_template_columns
from colo.tasks.messages import is_conversation, whole_prompt

# What published chat and instruction files call these roles.
_OTHER_NAMES = {
    "messages": ("conversations",),
    "system": ("system_prompt",),
    "input": ("context",),
    "output": ("response",),
    "tools": ("functions",),
}
_FOR_THE_TEMPLATE = ("system", "tools", "documents", "chat_template_kwargs")
_PARTS_OF_A_PROMPT = ("instruction", "input", "context", "history")


def _count_correct_tokens(output: Any, batch: Batch) -> dict[str, Tensor]:
    """For logits [rows, positions, vocabulary] that line up with the labels. No class equals an ignored label."""
    logits, labels = logits_of(output), batch["labels"]
    if logits is None or logits.ndim != 3 or logits.shape[:2] != labels.shape:
        return {}
    return {"token_accuracy": (logits.argmax(-1) == labels).sum()}


def _count_correct_next_tokens(output: Any, batch: Batch) -> dict[str, Tensor]:
    """Each position predicts the next label. The model may have dropped the last one, which predicts none."""
    logits, labels = logits_of(output), batch["labels"]
    if logits is None or logits.ndim != 3 or logits.shape[0] != labels.shape[0]:
        return {}
    # A plan fuses this argmax into the loss head, so the logits are never whole.
    predicted = logits.argmax(-1)
    if predicted.shape[1] == labels.shape[1]:
        predicted = predicted[:, :-1]
    elif predicted.shape[1] != labels.shape[1] - 1:
        return {}
    return {"token_accuracy": (predicted == labels[:, 1:]).sum()}


@dataclass(frozen=True)
class CausalLM(Task):
    """Predict the next token: everywhere in packed text, and in the answers only of prompts and conversations."""

    name = "causal_lm"
    metrics: ClassVar[Any] = staticmethod(_count_correct_next_tokens)
    longest_row = 2048
    forms: ClassVar[tuple[Form, ...]] = (
        Form("ids", ("input_ids",), ("labels", "attention_mask")),
        Form("answers", ("messages",), _FOR_THE_TEMPLATE, _OTHER_NAMES, echoes=_PARTS_OF_A_PROMPT),
        Form(
            "answers",
            ("prompt", "completion"),
            ("instruction", "input", "history", *_FOR_THE_TEMPLATE),
            _OTHER_NAMES,
            echoes=("context",),
        ),
        # Many instruction files hold each row's finished `text` beside its parts.
        Form("packed", ("text",), echoes=("system", "instruction", "input", "output", "response")),
        Form(
            "answers", ("instruction", "output"), ("input", "history", *_FOR_THE_TEMPLATE), _OTHER_NAMES, ("context",)
        ),
    )

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        if encoding.kind == "ids":
            return encode.given_ids(rows, encoding, tally, shift=1)
        if encoding.kind == "packed":
            return encode.pack(rows, tokenizer_of(encoding), tokenizer_of(encoding).prefix, tally)
        return self._encode_answers(rows, encoding, tally)

    def _encode_answers(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        tokenizer, limit = tokenizer_of(encoding), encoding.seq_len
        chat = ChatEncoder(tokenizer, tally)
        for row in rows:
            ids, is_target = self._encode_answer(row, chat, encoding, tally)
            if len(ids) > limit:
                tally.note("truncated", row)
            # Nothing comes before the first token, so it is never predicted.
            if not is_target[1:limit].any():
                tally.note("targets_cut" if is_target[limit:].any() else "no_targets", row)
                continue
            ids = ids[:limit].astype(np.int32)
            yield {"input_ids": ids, "labels": np.where(is_target[:limit], ids, np.int32(IGNORE))}

    def _encode_answer(
        self, row: Row, chat: ChatEncoder, encoding: Encoding, tally: Tally
    ) -> tuple[np.ndarray, np.ndarray]:
        """A row's ids, and for each whether it is a target."""
        # To ask for a template is to ask that a plain prompt and its completion go through it too.
        if tokenizer_of(encoding).chosen_template is not None or is_conversation(row):
            return chat.encode(row)
        return self._encode_completion(row, encoding, tally)

    def _encode_completion(self, row: Row, encoding: Encoding, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        """The ids of a prompt, its completion and an end token, and for each whether it is a target."""
        tokenizer = tokenizer_of(encoding)
        require_no_template_columns(row)
        prompt, completion = encode.clip(whole_prompt(row), encoding), encode.head(row, "completion", encoding)
        if not completion:
            return np.zeros(0, np.int32), np.zeros(0, bool)
        prompt_ids, joined_ids = (ids.tolist() for ids in tokenizer.encode([prompt, prompt + completion]))
        # The prompt keeps the ids that it has alone, as at inference, even where a token would span the join.
        if joined_ids[: len(prompt_ids)] == prompt_ids:
            answer_ids = joined_ids[len(prompt_ids) :]
        else:
            answer_ids = tokenizer.encode([completion])[0].tolist()
        prompt_ids = encode.enclose(prompt_ids, tokenizer.prefix, ())
        ids = np.array(prompt_ids + encode.enclose(answer_ids, (), encode.end_of_text(tokenizer)))
        if tokenizer.eos_id is not None:
            tally.stop_token_ids.add(tokenizer.eos_id)
        return ids, np.arange(len(ids)) >= len(prompt_ids)

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        if encoding.kind != "packed":
            return super().collate(rows, encoding, seeds)
        ids = pad([row["input_ids"] for row in rows], encoding.pad_id)
        return {"input_ids": ids, "labels": ids.clone()}

    def count_targets(self, batch: Batch) -> Tensor:
        """The model shifts the labels, so a row's first is no target."""
        return (batch["labels"][:, 1:] != IGNORE).sum(1)


@dataclass(frozen=True)
class MaskedLM(Task):
    """Predict a share of the tokens, of which 80% are hidden, 10% replaced at random and 10% left, as BERT does."""

    mask_fraction: float = 0.15

    name = "masked_lm"
    metrics = staticmethod(_count_correct_tokens)
    forms = (Form("ids", ("input_ids", "labels"), ("attention_mask",)), Form("packed", ("text",)))

    def __post_init__(self) -> None:
        if not 0 < self.mask_fraction <= 1:
            raise ColoError(f"task.mask_fraction={self.mask_fraction} must be above 0 and at most 1, such as 0.15.")

    def check(self, encoding: Encoding) -> None:
        if encoding.kind == "packed" and tokenizer_of(encoding).mask_id is None:
            raise ColoError(
                f"task=masked_lm needs a mask token, and the tokenizer {tokenizer_of(encoding).name} has none. "
                "Use an encoder such as BERT, or data.tokenizer=bytes."
            )

    def window(self, encoding: Encoding) -> int:
        """Each row gets its own special tokens, such as [CLS] and [SEP], so the window leaves room for them."""
        if encoding.tokenizer is None:
            return encoding.seq_len
        return encoding.seq_len - len(encoding.tokenizer.prefix) - len(encoding.tokenizer.suffix)

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        if encoding.kind == "ids":
            return encode.given_ids(rows, encoding, tally, shift=0)
        return encode.pack(rows, tokenizer_of(encoding), (), tally)

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        if encoding.kind != "packed":
            return super().collate(rows, encoding, seeds)
        masked = [self._mask(row["input_ids"], encoding, seed) for row, seed in zip(rows, seeds, strict=True)]
        return {
            "input_ids": pad([ids for ids, _ in masked], encoding.pad_id),
            "labels": pad([labels for _, labels in masked], IGNORE),
        }

    def _mask(self, window: np.ndarray, encoding: Encoding, seed: str) -> tuple[np.ndarray, np.ndarray]:
        """One row's `input_ids` and `labels`."""
        tokenizer = tokenizer_of(encoding)
        ids = np.array([*tokenizer.prefix, *window.tolist(), *tokenizer.suffix])
        # NumPy keeps RandomState's streams the same in every release, which a resumed run relies on.
        random = np.random.RandomState(np.frombuffer(xxhash.xxh3_128_digest(seed.encode()), "<u4"))
        ordinary = np.flatnonzero(~np.isin(ids, tokenizer.special_ids))
        if not ordinary.size:  # a row needs a target, even if it holds nothing but special tokens
            ordinary = np.arange(len(window)) + len(tokenizer.prefix)
        chosen = random.permutation(ordinary)[: max(1, round(self.mask_fraction * len(ordinary)))]
        labels = np.full(len(ids), IGNORE)
        labels[chosen] = ids[chosen]
        draw = random.random_sample(len(chosen))
        random_ids = random.randint(min(tokenizer.vocab_size, encoding.vocab_size or 2**31), size=len(chosen))
        hidden, replaced = draw < 0.8, (draw >= 0.8) & (draw < 0.9)
        ids[chosen[hidden]] = tokenizer.mask_id
        ids[chosen[replaced]] = random_ids[replaced]
        return ids, labels


def _pairs(required: tuple[str, ...], optional: tuple[str, ...], names_of_prompt: tuple[str, ...] = ()) -> Form:
    """A form of `Seq2Seq`. No chat template is there to write a history or tools."""
    other_names = {"prompt": names_of_prompt, "completion": ("target", "output", "summary", "response")}
    return Form("pairs", required, optional, _OTHER_NAMES | other_names, echoes=("context", "history", "tools"))


@dataclass(frozen=True)
class Seq2Seq(Task):
    """Write a target text from a source text, with an encoder and a decoder. `prefix` goes before each source."""

    prefix: str = ""

    name = "seq2seq"
    metrics = staticmethod(_count_correct_tokens)
    forms = (
        Form("ids", ("input_ids", "labels"), ("attention_mask",)),
        _pairs(("prompt", "completion"), ("system", "instruction", "input")),
        # Alpaca's columns come before a `source` or a `text` that such a file may also have.
        _pairs(("instruction", "input", "completion"), ("system",)),
        _pairs(
            ("prompt", "completion"), ("system", "instruction", "input"), ("source", "input", "text", "instruction")
        ),
    )

    def recipe(self) -> object:
        return self.prefix

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        if encoding.kind == "ids":
            return self._encode_ids(rows, encoding, tally)
        return self._encode_texts(rows, encoding, tally)

    def _encode_ids(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        limit = encoding.seq_len
        for row in rows:
            ids, labels = encode.read_ids(row, "input_ids", encoding), encode.read_ids(row, "labels", encoding)
            ids = ids[encode.unpadded(row, len(ids))]
            if max(len(ids), len(labels)) > limit:
                tally.note("truncated", row)
            if (labels[:limit] == IGNORE).all():
                tally.note("no_targets" if (labels == IGNORE).all() else "targets_cut", row)
            yield {"input_ids": ids[:limit], "labels": labels[:limit]}

    def _encode_texts(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        tokenizer = tokenizer_of(encoding)
        end, limit = encode.end_of_text(tokenizer), encoding.seq_len
        for batch in encode.batched(rows):
            sources = tokenizer.encode([self.prefix + encode.clip(whole_prompt(row), encoding) for row in batch])
            completions = [encode.head(row, "completion", encoding) for row in batch]
            targets, prefix, suffix = tokenizer.encode_targets(completions)
            for row, source, target in zip(batch, sources, targets, strict=True):
                if not target.size:
                    tally.note("no_targets", row)
                    continue
                ids, source_cut = encode.enclose_within(source, tokenizer.prefix, tokenizer.suffix or end, limit)
                labels, target_cut = encode.enclose_within(target, prefix, suffix or end, limit)
                if source_cut or target_cut:
                    tally.note("truncated", row)
                yield {"input_ids": np.array(ids, np.int32), "labels": np.array(labels, np.int32)}

    def count_tokens(self, batch: Batch) -> int:
        """The encoder's and the decoder's."""
        return super().count_tokens(batch) + int(self.count_targets(batch).sum())
