"""Language modelling: the next token, masked tokens, and one text from another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Encoding
from colo.data.rows import Form, Row
from colo.errors import ColoError
from colo.tasks import chat, encode
from colo.tasks.base import Batch, Tally, Task, pad, tokenizer_of


@dataclass(frozen=True)
class CausalLM(Task):
    """Predict the next token: everywhere in packed text, and in the answers only of prompts and conversations."""

    name = "causal_lm"
    longest_row = 2048
    forms = (
        Form("ids", ("input_ids",), ("labels", "attention_mask")),
        Form("answers", ("messages",), ("tools",), {"messages": ("conversations",)}),
        Form("answers", ("prompt", "completion"), ("tools",)),
        Form("packed", ("text",)),
    )

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        if encoding.kind == "ids":
            return encode.given_ids(rows, encoding, tally, shift=1)
        if encoding.kind == "packed":
            return encode.pack(rows, tokenizer_of(encoding), tokenizer_of(encoding).prefix, tally)
        return self._encode_answers(rows, encoding, tally)

    def _encode_answers(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        limit = encoding.seq_len
        markers = tokenizer_of(encoding).marker_ids
        for row in rows:
            ids, marked = self._mark_answer(row, encoding)
            ends_answer = marked & ~np.append(marked[1:], False)
            tally.stop_token_ids.update(markers.intersection(ids[ends_answer].tolist()))
            if len(ids) > limit:
                tally.note("truncated", row)
            if not marked[1:limit].any():
                tally.note("targets_cut" if marked[limit:].any() else "no_targets", row)
                continue
            ids = ids[:limit].astype(np.int32)
            yield {"input_ids": ids, "labels": np.where(marked[:limit], ids, np.int32(IGNORE))}

    def _mark_answer(self, row: Row, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
        tokenizer = tokenizer_of(encoding)
        if "messages" in row.values:
            return chat.encode_chat(row, chat.read_messages(row, "messages"), 0, tokenizer)
        if chat.has_message_lists(row):
            asked = chat.read_messages(row, "prompt")
            return chat.encode_chat(row, asked + chat.read_messages(row, "completion"), len(asked), tokenizer)
        prompt, completion = encode.head(row, "prompt", encoding), encode.head(row, "completion", encoding)
        if not completion:
            return np.zeros(0, np.int32), np.zeros(0, bool)
        asked_ids, together = (ids.tolist() for ids in tokenizer.encode([prompt, prompt + completion]))
        # The prompt keeps the ids that it has alone, as at inference, even where a token would span the join.
        if together[: len(asked_ids)] == asked_ids:
            answer = together[len(asked_ids) :]
        else:
            answer = tokenizer.encode([completion])[0].tolist()
        asked_ids = encode.enclose(asked_ids, tokenizer.prefix, ())
        ids = np.array(asked_ids + encode.enclose(answer, (), encode.end_of_text(tokenizer)))
        return ids, np.arange(len(ids)) >= len(asked_ids)

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        if encoding.kind != "packed":
            return super().collate(rows, encoding, seeds)
        ids = pad([row["input_ids"] for row in rows], encoding.pad_id)
        return {"input_ids": ids, "labels": ids.clone()}

    def count_targets(self, batch: Batch) -> Tensor:
        return (batch["labels"][:, 1:] != IGNORE).sum(1)


@dataclass(frozen=True)
class MaskedLM(Task):
    """Predict a share of the tokens, of which 80% are hidden, 10% replaced at random and 10% left, as BERT does."""

    mask_fraction: float = 0.15

    name = "masked_lm"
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
        tokenizer = encoding.tokenizer
        return encoding.seq_len - (len(tokenizer.prefix) + len(tokenizer.suffix) if tokenizer else 0)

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
        tokenizer = tokenizer_of(encoding)
        ids = np.array([*tokenizer.prefix, *window.tolist(), *tokenizer.suffix])
        # NumPy keeps RandomState's streams the same in every release, which a resumed run relies on.
        random = np.random.RandomState(np.frombuffer(xxhash.xxh3_128_digest(seed.encode()), "<u4"))
        ordinary = np.flatnonzero(~np.isin(ids, tokenizer.special_ids))
        if not ordinary.size:
            ordinary = np.arange(len(window)) + len(tokenizer.prefix)
        chosen = random.permutation(ordinary)[: max(1, round(self.mask_fraction * len(ordinary)))]
        labels = np.full(len(ids), IGNORE)
        labels[chosen] = ids[chosen]
        draw = random.random_sample(len(chosen))
        others = random.randint(min(tokenizer.vocab_size, encoding.vocab_size or 2**31), size=len(chosen))
        ids[chosen] = np.select(
            [draw < 0.8, draw < 0.9], [np.full_like(others, tokenizer.mask_id), others], ids[chosen]
        )
        return ids, labels


@dataclass(frozen=True)
class Seq2Seq(Task):
    """Write a target text from a source text, with an encoder and a decoder. `prefix` goes before each source."""

    prefix: str = ""

    name = "seq2seq"
    forms = (
        Form("ids", ("input_ids", "labels"), ("attention_mask",)),
        Form(
            "pairs",
            ("prompt", "completion"),
            other_names={"prompt": ("source", "input", "text"), "completion": ("target", "output", "summary")},
        ),
    )

    def recipe(self) -> object:
        return self.prefix

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        return (self._encode_ids if encoding.kind == "ids" else self._encode_texts)(rows, encoding, tally)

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
            sources = encode.encode_texts(batch, "prompt", encoding, self.prefix)
            targets, prefix, suffix = tokenizer.encode_targets(
                [encode.head(row, "completion", encoding) for row in batch]
            )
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
        return super().count_tokens(batch) + int(self.count_targets(batch).sum())
