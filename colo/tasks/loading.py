"""From settings to a corpus: choose the encoding, fill the cache, report on it, and split off validation rows."""

import logging
from dataclasses import replace

from colo.data.cache import RowStore
from colo.data.columns import Columns
from colo.data.corpus import Corpus, CorpusSplit, Encoding
from colo.data.limits import require_batch_fits
from colo.data.settings import Data
from colo.data.sources import find_sources
from colo.data.tokenizer import Bytes
from colo.errors import ColoError
from colo.tasks.base import Batch, Label, Model, ModelLimits, Task
from colo.tasks.choices import PACKED_SEQ_LEN, choose_encoding, choose_seq_len
from colo.tasks.classification import ImageClassification
from colo.tasks.labels import number_classes
from colo.tasks.language import MaskedLM
from colo.tasks.packing import pack_corpus
from colo.tasks.reader import Reader
from colo.tasks.report import report_corpus, report_fates

logger = logging.getLogger(__name__)

# Unless told otherwise, this share of the rows is held out, up to this many.
VAL_FRACTION, VAL_ROWS = 0.05, 256


def load_corpus(data: Data, task: Task, model: Model, seed: int) -> Corpus:
    """Check the data, and encode it unless the cache has it. Any number of processes may call this at once."""
    # Each list below has one item for the training rows, and a second if the validation rows are kept apart.
    columns = Columns(task.forms, data.named_columns(), data.ignore_columns)
    sources = find_sources(data, images=isinstance(task, ImageClassification))
    readers = [Reader(source, columns, data) for source in sources if source]
    names = [reader.source.name for reader in readers]
    readers[0].check_kind(readers[-1].first)

    limits = model.limits()
    encoding = choose_encoding(data, task, model, limits, readers)
    stores = [reader.encode(task, encoding) for reader in readers]
    for name, store in zip(names, stores, strict=True):
        report_fates(name, store, encoding)
    if stores[0].columns.keys() != stores[-1].columns.keys():
        raise ColoError(f"{names[0]} and {names[-1]} must have the same columns.")

    if encoding.kind == "packed":
        splits = _cut_into_windows(stores, names, task, encoding, data)
    else:
        splits = [CorpusSplit(store, 0, len(store)) for store in stores]
    label_names = None
    if stores[0].facts["labels"]:
        seen = [_labels_in(store) for store in stores]
        label_names, classes = number_classes(seen, limits.label_names, readers[0].first.classes)
        splits = [replace(split, classes=each) for split, each in zip(splits, classes, strict=True)]
    train, val = splits if len(splits) == 2 else _hold_out(splits[0], data)

    stop_token_ids = tuple(stores[0].facts["stop_token_ids"])
    corpus = Corpus(task, encoding, train, val, data.shuffle, seed, label_names, stop_token_ids)
    _check_vocabulary(corpus, limits)
    report_corpus(corpus, names, readers[0].first)
    return pack_corpus(corpus, data, limits) if data.pack else corpus


def example_batch(data: Data, task: Task, model: Model, size: int) -> Batch:
    """A batch of the right keys and shapes, made without reading any data."""
    limits = model.limits()
    if isinstance(task, ImageClassification):
        encoding = Encoding("image", 1, image=task.image_format(limits, None))
    else:
        kind = "packed" if any(form.kind == "packed" for form in task.forms) else "ids"
        seq_len = choose_seq_len(data, limits, PACKED_SEQ_LEN)
        encoding = Encoding(kind, seq_len, vocab_size=min(limits.vocab_size or 256, 256), tokenizer=Bytes())
    row = task.blank_row(encoding)
    require_batch_fits(size, task.collate([row], encoding, ["0"]))
    batch = task.collate([row] * size, encoding, [str(index) for index in range(size)])
    if "input_ids" in batch and encoding.vocab_size:
        batch["input_ids"] %= encoding.vocab_size  # the mask token may be beyond a small vocabulary
    return batch


def _labels_in(store: RowStore) -> dict[str, Label]:
    return {name: Label(*fields) for name, fields in store.facts["labels"].items()}


def _cut_into_windows(
    stores: list[RowStore], names: list[str], task: Task, encoding: Encoding, data: Data
) -> list[CorpusSplit]:
    """Packed text as rows of equal length. Too short a text is one shorter row, unless a length was asked for."""
    splits = []
    for store, name in zip(stores, names, strict=True):
        tokens, width = store.columns["input_ids"]["size"], task.window(encoding)
        must_fill_a_row = data.seq_len is not None and store is stores[0]
        if tokens < 2 or (must_fill_a_row and tokens < width):
            raise ColoError(
                f"{name} holds {tokens} tokens, which do not fill one row of {encoding.seq_len}. "
                "Lower data.seq_len, or give more text."
            )
        width = min(width, tokens)
        splits.append(CorpusSplit(store, 0, tokens // width, width))
    return splits


def _hold_out(whole: CorpusSplit, data: Data) -> tuple[CorpusSplit, CorpusSplit | None]:
    """The training rows and the validation rows, of which each has at least one."""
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
    # Neighbouring windows share a document, so packed text holds out its end.
    whole = replace(whole, scatter=data.shuffle and whole.width is None)
    return replace(whole, count=whole.count - held), replace(whole, start=whole.count - held, count=held)


def _check_vocabulary(corpus: Corpus, limits: ModelLimits) -> None:
    """Refuses ids that the model cannot embed. Those of a row of ids were checked as it was read."""
    tokenizer = corpus.encoding.tokenizer
    if tokenizer is None or limits.vocab_size is None or corpus.encoding.kind == "ids":
        return
    # A batch may hold special tokens that the cache does not.
    largest = max(corpus.largest_id, int(corpus.example_batch(1)["input_ids"].max()))
    if isinstance(corpus.task, MaskedLM):
        largest = max(largest, tokenizer.mask_id or 0)
    if largest >= limits.vocab_size:
        or_chars = "" if tokenizer.name == "chars" else ", or data.tokenizer=chars"
        raise ColoError(
            f"The tokenizer {tokenizer.name} gives ids up to {largest}, but the model's vocabulary is "
            f"{limits.vocab_size}. Use the model's own tokenizer, a model with a vocabulary of {tokenizer.vocab_size}"
            f"{or_chars}. To grow the embedding of a model=hf, add +model.config.vocab_size={tokenizer.vocab_size}."
        )
