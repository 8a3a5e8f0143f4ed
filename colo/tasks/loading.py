"""From settings to a corpus: choose the encoding, fill the cache, report on it, and split off validation rows."""

import logging
import sys
from dataclasses import replace
from pathlib import Path

from colo.data.cache import Store
from colo.data.corpus import Corpus, Encoding, Split
from colo.data.rows import Columns
from colo.data.settings import Data
from colo.data.sources import find_sources
from colo.data.tokenizer import Bytes, Chars, Pretrained, Tokenizer
from colo.errors import ColoError
from colo.tasks.base import Batch, Label, Model, ModelLimits, Task
from colo.tasks.classification import ImageClassification
from colo.tasks.labels import number_classes
from colo.tasks.language import CausalLM, MaskedLM, Seq2Seq
from colo.tasks.reader import Reader

logger = logging.getLogger(__name__)

PACKED_SEQ_LEN = 128
VAL_FRACTION, VAL_ROWS = 0.05, 256
_FATES = {
    "empty": "are empty, and are left out",
    "truncated": "are longer than {seq_len} tokens (data.seq_len), and are truncated",
    "targets_cut": "lose all their targets to truncation at {seq_len} tokens, and teach nothing",
    "no_targets": "have no target to learn, and teach nothing",
}


def load_corpus(data: Data, task: Task, model: Model, seed: int) -> Corpus:
    """Check the data, and encode it unless the cache has it. Any number of processes may call this at once."""
    columns = Columns(task.forms, data.named_columns())
    sources = find_sources(data, images=isinstance(task, ImageClassification))
    readers = [Reader(source, columns, data) for source in sources if source]
    first = readers[0].first
    readers[0].check_kind(readers[-1].first)
    limits = model.limits()
    encoding = _choose_encoding(data, task, model, limits, readers)
    stores = [reader.encode(task, encoding) for reader in readers]
    for reader, store in zip(readers, stores, strict=True):
        _report(reader.source.name, store, encoding)
    if stores[0].columns.keys() != stores[-1].columns.keys():
        raise ColoError(f"{readers[0].source.name} and {readers[-1].source.name} must have the same columns.")

    if encoding.kind == "packed":
        splits = _windows(stores, readers, task, encoding, data)
    else:
        splits = [Split(store, 0, len(store)) for store in stores]
    names = None
    if stores[0].facts["labels"]:
        seen = [{name: Label(*facts) for name, facts in store.facts["labels"].items()} for store in stores]
        names, classes = number_classes(seen, limits.label_names, first.classes)
        splits = [replace(split, classes=each) for split, each in zip(splits, classes, strict=True)]
    train, val = splits if len(splits) == 2 else _hold_out(splits[0], data)
    corpus = Corpus(task, encoding, train, val, data.shuffle, seed, names, tuple(stores[0].facts["stop_token_ids"]))
    _check_vocabulary(corpus, limits)
    logger.info(
        "Data: %s rows to train on and %s to evaluate, from %s (%s%s).",
        f"{corpus.train_rows:,}",
        f"{corpus.val_rows:,}",
        " and ".join(reader.source.name for reader in readers),
        ", ".join(first.column_names or first.values),
        f"; {len(names)} classes" if names else "",
    )
    return corpus


def example_batch(data: Data, task: Task, model: Model, size: int) -> Batch:
    """A batch of the right keys and shapes, made without reading any data."""
    limits = model.limits()
    if isinstance(task, ImageClassification):
        encoding = Encoding("image", 1, image=task.image_format(limits, None))
    else:
        kind = "packed" if any(form.kind == "packed" for form in task.forms) else "ids"
        seq_len = _seq_len(data, limits, PACKED_SEQ_LEN)
        encoding = Encoding(kind, seq_len, vocab_size=min(limits.vocab_size or 256, 256), tokenizer=Bytes())
    batch = task.collate([task.blank_row(encoding)] * size, encoding, [str(index) for index in range(size)])
    if "input_ids" in batch and encoding.vocab_size:
        batch["input_ids"] %= encoding.vocab_size
    return batch


def _seq_len(data: Data, limits: ModelLimits, usual: int) -> int:
    if data.seq_len is None:
        return min(usual, limits.max_positions or usual)
    if limits.max_positions and data.seq_len > limits.max_positions:
        problem = f"data.seq_len={data.seq_len} is more than the model's {limits.max_positions} positions."
        if not limits.can_extrapolate:
            raise ColoError(f"{problem} Use data.seq_len={limits.max_positions} or less.")
        logger.warning("%s Its rotary positions go on, but it has not seen them.", problem)
    return data.seq_len


def _choose_encoding(data: Data, task: Task, model: Model, limits: ModelLimits, readers: list[Reader]) -> Encoding:
    first = readers[0].first
    if isinstance(task, ImageClassification):
        return Encoding(first.kind, 1, image=task.image_format(limits, first))
    tokenizer = _choose_tokenizer(data, task, model, limits, readers)
    usual = {"packed": PACKED_SEQ_LEN, "ids": limits.max_positions or sys.maxsize}.get(first.kind, task.longest_row)
    pad_ids = (limits.pad_id, tokenizer and tokenizer.pad_id, tokenizer and tokenizer.eos_id)
    # A model that says nothing of its vocabulary, and is given ready-made ids, is sure to have only the id 0.
    room = limits.vocab_size or (tokenizer.vocab_size if tokenizer and first.kind != "ids" else 1)
    pad_id = next((each for each in pad_ids if isinstance(each, int) and 0 <= each < room), 0)
    encoding = Encoding(first.kind, _seq_len(data, limits, usual), pad_id, limits.vocab_size, tokenizer)
    if tokenizer and first.kind != "ids" and encoding.seq_len <= len(tokenizer.prefix) + len(tokenizer.suffix):
        raise ColoError(f"data.seq_len={encoding.seq_len} has room only for the tokenizer's special tokens. Raise it.")
    task.check(encoding)
    return encoding


def _choose_tokenizer(
    data: Data, task: Task, model: Model, limits: ModelLimits, readers: list[Reader]
) -> Tokenizer | None:
    kind = readers[0].first.kind
    if data.tokenizer == "bytes":
        return Bytes()
    if data.tokenizer == "chars":
        if kind == "ids":
            return None
        alphabet = "".join(reader.alphabet() for reader in readers) + (task.prefix if isinstance(task, Seq2Seq) else "")
        return Chars(alphabet, specials=not (kind == "packed" and isinstance(task, CausalLM)))
    if data.tokenizer not in ("auto", "model"):
        folder = Path(data.tokenizer).expanduser()
        return Pretrained(str(folder.absolute()) if folder.exists() else data.tokenizer, limits.trust_remote_code)
    if model.tokenizer_source:
        return Pretrained(model.tokenizer_source, limits.trust_remote_code)
    if data.tokenizer == "model":
        raise ColoError("data.tokenizer=model, but the model has no tokenizer files. Use auto, bytes or chars.")
    return None if kind == "ids" else Bytes()


def _report(name: str, store: Store, encoding: Encoding) -> None:
    counts, first = store.facts["counts"], store.facts["first"]
    read, cut = counts["read"], counts.get("targets_cut", 0)
    if not len(store) or cut + counts.get("no_targets", 0) == read:
        if counts.get("empty") == read:
            raise ColoError(f"{name}: the text is empty in all {read:,} rows. Fill it in, or check data.text_column.")
        if cut:
            raise ColoError(
                f"{name}: truncation at {encoding.seq_len} tokens leaves none of the {read:,} rows with a target. "
                "Raise data.seq_len, or shorten the prompts."
            )
        raise ColoError(
            f"{name}: none of the {read:,} rows has a target to learn. Give rows with text, an answer (an "
            "'assistant' message, in a conversation) or labels other than -100."
        )
    for fate, outcome in _FATES.items():
        if counts.get(fate):
            outcome = outcome.format(seq_len=encoding.seq_len)
            logger.warning("%s of %s rows %s; the first is %s.", f"{counts[fate]:,}", f"{read:,}", outcome, first[fate])


def _windows(stores: list[Store], readers: list[Reader], task: Task, encoding: Encoding, data: Data) -> list[Split]:
    splits = []
    for store, reader in zip(stores, readers, strict=True):
        tokens, width = store.columns["input_ids"]["size"], task.window(encoding)
        if tokens < 2 or (tokens < width and data.seq_len and reader is readers[0]):
            raise ColoError(
                f"{reader.source.name} holds {tokens} tokens, which do not fill one row of {encoding.seq_len}. "
                "Lower data.seq_len, or give more text."
            )
        width = min(width, tokens)
        splits.append(Split(store, 0, tokens // width, width))
    return splits


def _hold_out(whole: Split, data: Data) -> tuple[Split, Split | None]:
    if data.val_fraction == 0:
        return whole, None
    if whole.count == 1:
        if data.val_fraction:
            raise ColoError(
                f"data.val_fraction={data.val_fraction} cannot split one row. Give more data, a lower data.seq_len "
                "or data.val_path, or set data.val_fraction=0."
            )
        logger.warning("There is only one row, so none is held out for evaluation.")
        return whole, None
    wanted = whole.count * data.val_fraction if data.val_fraction else min(whole.count * VAL_FRACTION, VAL_ROWS)
    held = min(max(1, round(wanted)), whole.count - 1)
    whole = replace(whole, scatter=data.shuffle and whole.width is None)
    return replace(whole, count=whole.count - held), replace(whole, start=whole.count - held, count=held)


def _check_vocabulary(corpus: Corpus, limits: ModelLimits) -> None:
    tokenizer = corpus.encoding.tokenizer
    if tokenizer is None or limits.vocab_size is None or corpus.encoding.kind == "ids":
        return
    largest = max(corpus.largest_id, int(corpus.example_batch(1)["input_ids"].max()))
    if isinstance(corpus.task, MaskedLM):
        largest = max(largest, tokenizer.mask_id or 0)
    if largest >= limits.vocab_size:
        raise ColoError(
            f"The tokenizer {tokenizer.name} gives ids up to {largest}, but the model's vocabulary is "
            f"{limits.vocab_size}. Use the model's own tokenizer, a model with a vocabulary of {tokenizer.vocab_size}"
            f"{', or data.tokenizer=chars' * (tokenizer.name != 'chars')}. To grow the embedding of a model=hf, add "
            f"+model.config.vocab_size={tokenizer.vocab_size}."
        )
