"""`mode=data`: a few rows as the model will see them, with their targets marked, and the counts and lengths of all."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from colo.data.corpus import IGNORE, Corpus, CorpusSplit, Encoding, Selection
from colo.data.dataset import DatasetCorpus
from colo.data.mixture import Mixture
from colo.data.stream import Stream
from colo.pipeline import batches
from colo.tasks.base import Batch
from colo.tasks.language import MaskedLM, Seq2Seq
from colo.tasks.tagging import TokenClassification

ROWS_SHOWN = 3
OPEN, CLOSE = "⟦", "⟧"
_CHARS_SHOWN = 2000  # of one run of targets, or of context
_CLASSES_SHOWN = 20
_ROWS_AT_ONCE = 4096
_STREAM_ROWS = 1000


def show_corpus(corpus: Corpus) -> dict[str, Any]:
    """Prints the preview, and returns the figures of the `train` and `val` rows, or those of a mixture's `sources`."""
    if isinstance(corpus, DatasetCorpus):
        return _show_dataset(corpus)
    print(f"The first rows of training. Targets are between {OPEN} and {CLOSE}.\n")
    if not isinstance(corpus, Mixture):
        return _show_source(corpus)
    sources = {}
    for (name, source), share in zip(corpus.sources.items(), corpus.shares, strict=True):
        print(f"== {name}: {float(share):.1%} of the rows ==\n")
        sources[name] = {"share": float(share), **_show_source(source)}
        print()
    _show_shares_of_targets(sources)
    return {"sources": sources}


def _show_dataset(corpus: DatasetCorpus) -> dict[str, Any]:
    """A user's own rows can be anything, so this shows what a batch of them holds."""
    print(f"A batch of {ROWS_SHOWN} rows:")
    leaves, paths, _ = batches.flatten(corpus.train_batch(0, ROWS_SHOWN))
    for leaf, path in zip(leaves, paths, strict=True):
        text = f"{leaf!r:.200}"
        if isinstance(leaf, Tensor) and leaf.numel():
            text = f"{leaf.dtype} {list(leaf.shape)}, from {leaf.min():.3g} to {leaf.max():.3g}"
        print(f"  {path or 'the batch'}: {_printable(text)}", flush=True)
    return {"train": {"rows": corpus.train_rows}, "val": {"rows": corpus.val_rows}}


def _show_shares_of_targets(sources: dict[str, dict[str, Any]]) -> None:
    """The loss is a mean over targets, so a source of long rows counts for more than its weight."""
    drawn = {}
    for name, figures in sources.items():
        train = figures["train"]
        drawn[name] = figures["share"] * train.get("targets", train["rows"]) / train["rows"]
    for name, figures in sources.items():
        figures["share_of_targets"] = drawn[name] / sum(drawn.values())
    shares = [f"{name} {figures['share_of_targets']:.1%}" for name, figures in sources.items()]
    print(f"Share of the targets: {', '.join(shares)}", flush=True)


def _show_source(corpus: Corpus) -> dict[str, Any]:
    lines = []
    for position in range(min(ROWS_SHOWN, corpus.train_rows)):
        batch = corpus.train_batch(position, 1)
        lines += [_heading(corpus, batch, position), _row_text(corpus, batch), ""]

    figures = {}
    for name, split in (("train", corpus.train), ("val", corpus.val)):
        if name == "train" and isinstance(corpus, Stream):
            figures[name] = _measure(corpus, corpus.train, _STREAM_ROWS) | {"streamed": True}
            lines += _describe("train (the start of the stream)", figures[name])
        elif split is not None:
            figures[name] = _measure(corpus, split, split.count)
            lines += _describe(name, figures[name])
    if corpus.stop_token_ids:
        tokens = [_spell([index], corpus.encoding) for index in corpus.stop_token_ids]
        lines.append(f"Answers end with: {' '.join(tokens)}")
    print("\n".join(lines), flush=True)
    return figures


def _heading(corpus: Corpus, batch: Batch, position: int) -> str:
    if corpus.encoding.image:
        return f"Row {position + 1}:"
    targets = int(corpus.task.count_targets(batch).sum())
    return f"Row {position + 1} (tokens: {corpus.count_tokens(batch):,}, targets: {targets:,}):"


def _row_text(corpus: Corpus, batch: Batch) -> str:
    """`batch` has one row, so it has no padding."""
    encoding = corpus.encoding
    if isinstance(corpus.task, TokenClassification):
        tags = iter(_labels_of(corpus, batch))
        pieces = []
        for token, label in zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True):
            tag = "" if label == IGNORE else OPEN + _printable(next(tags)) + CLOSE
            pieces.append(_spell([token], encoding) + tag)
        return " ".join(pieces)
    if corpus.task.classifies:
        label = OPEN + _printable(", ".join(_labels_of(corpus, batch))) + CLOSE
        if encoding.image:
            pixels = batch["pixel_values"][0]
            return f"An image of {list(pixels.shape)}, from {pixels.min():.3g} to {pixels.max():.3g} -> {label}"
        return f"{_spell(batch['input_ids'][0].tolist(), encoding)} -> {label}"

    if "rejected_labels" in batch:
        answers = []
        for name, prefix in (("chosen", ""), ("rejected", "rejected_")):
            length = int((batch[f"{prefix}labels"][0] != IGNORE).nonzero()[-1]) + 1
            answer = {key: batch[prefix + key][:, :length] for key in ("input_ids", "labels")}
            answers.append(f"{name}: {_row_text(corpus, answer)}")
        return "\n".join(answers)

    ids, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
    if isinstance(corpus.task, Seq2Seq):
        targets = [label for label in labels if label != IGNORE]
        return f"{_spell(ids, encoding)} -> {OPEN}{_spell(targets, encoding)}{CLOSE}"
    if not isinstance(corpus.task, MaskedLM):
        labels[0] = IGNORE  # nothing comes before the first token, so it is never predicted
    pieces = []
    for is_target, places in groupby(range(len(ids)), key=lambda place: labels[place] != IGNORE):
        if is_target:
            pieces.append(OPEN + _spell([labels[place] for place in places], encoding) + CLOSE)
        else:
            pieces.append(_spell([ids[place] for place in places], encoding))
    return "".join(pieces)


def _labels_of(corpus: Corpus, batch: Batch) -> list[str]:
    """The classes of a batch's one row, or its score."""
    labels = batch["labels"][0]
    if not corpus.label_names:
        return [f"{float(labels):g}"]
    numbers = labels.nonzero() if labels.is_floating_point() else labels
    return [corpus.label_names[number] for number in numbers.flatten().tolist() if number != IGNORE]


def _spell(ids: list[int], encoding: Encoding) -> str:
    """The ids as text with the special tokens in it, or as numbers if there is no tokenizer that knows them."""
    tokenizer = encoding.tokenizer
    if tokenizer is None or max(ids, default=0) >= tokenizer.vocab_size:
        text = f" {' '.join(map(str, ids))} "
    else:
        text = tokenizer.as_transformers().decode(ids, clean_up_tokenization_spaces=False)
    if len(text) > _CHARS_SHOWN:
        half = _CHARS_SHOWN // 2
        text = f"{text[:half]} [... {len(text) - _CHARS_SHOWN:,} characters ...] {text[-half:]}"
    return _printable(text)


def _printable(text: str) -> str:
    """Spells out control characters, so that a row cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def _measure(corpus: Corpus, split: CorpusSplit, count: int) -> dict[str, Any]:
    """The figures of the split's first `count` rows."""
    if split.width:
        # Packed rows are all alike, so one stands for all.
        batch = Selection(corpus, split, np.arange(1), "preview", 0).batch()
        length, targets = corpus.count_tokens(batch), int(corpus.task.count_targets(batch).sum())
        figures = {"rows": count, "tokens": count * length, "targets": count * targets}
        return figures | {"lengths": _summarise([length])}

    lengths: list[int] = []
    classes: Counter[str] = Counter()
    targets = 0
    for batch in _each_row(corpus, split, count):
        lengths.append(corpus.count_tokens(batch))
        targets += int(corpus.task.count_targets(batch).sum())
        if corpus.label_names:
            classes.update(set(_labels_of(corpus, batch)))
    measured: dict[str, Any] = {"rows": count}
    if not corpus.encoding.image:
        measured |= {"tokens": sum(lengths), "targets": targets, "lengths": _summarise(lengths)}
    if corpus.label_names:
        measured["classes"] = {name: classes[name] for name in corpus.label_names}
    return measured


def _each_row(corpus: Corpus, split: CorpusSplit, count: int) -> Iterator[Batch]:
    """Each row as a batch of its own, so that the task counts it just as it does in training."""
    for start in range(0, count, _ROWS_AT_ONCE):
        for row in split.rows(np.arange(start, min(start + _ROWS_AT_ONCE, count))):
            yield corpus.task.collate([row], corpus.encoding, ["preview"])


def _summarise(lengths: list[int]) -> dict[str, int]:
    quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf")
    return dict(zip(("shortest", "median", "p95", "longest"), map(int, quantiles), strict=True))


def _describe(name: str, figures: dict[str, Any]) -> list[str]:
    counts = [f"{figures[what]:,} {what}" for what in ("rows", "tokens", "targets") if what in figures]
    lines = [f"{name}: {', '.join(counts)}"]
    if "lengths" in figures:
        lines.append("  tokens in a row: " + ", ".join(f"{what} {size:,}" for what, size in figures["lengths"].items()))
    if "classes" in figures:
        classes = [f"{_printable(label)}: {rows:,}" for label, rows in figures["classes"].items()]
        more = f", and {len(classes) - _CLASSES_SHOWN:,} more" if len(classes) > _CLASSES_SHOWN else ""
        lines.append(f"  rows in each class: {', '.join(classes[:_CLASSES_SHOWN])}{more}")
    return lines
