"""From settings to a corpus: open each source, choose the encoding, load them, and mix them if there are several."""

import logging
from dataclasses import replace

from colo.data.columns import Columns
from colo.data.corpus import Corpus, CorpusSplit, Encoding
from colo.data.id_limit import IdLimit
from colo.data.limits import require_batch_fits
from colo.data.mix_entries import mix_entries
from colo.data.mixture import Mixture
from colo.data.settings import Data
from colo.data.sources import find_sources
from colo.data.tokenizer import Bytes
from colo.errors import ColoError
from colo.tasks.base import Batch, Label, Model, ModelLimits, Task
from colo.tasks.choices import PACKED_SEQ_LEN, choose_encodings, choose_seq_len
from colo.tasks.classification import ImageClassification, TextClassification
from colo.tasks.custom import CustomTask
from colo.tasks.inputs import CachedInput, Input, ShardInput, holds_shards
from colo.tasks.labels import number_classes
from colo.tasks.language import MaskedLM
from colo.tasks.messages import answer_rows, is_conversation
from colo.tasks.packing import pack_corpus
from colo.tasks.report import report_mixture
from colo.tasks.streaming import StreamInput

logger = logging.getLogger(__name__)


def load_corpus(data: Data, task: Task, model: Model, seed: int) -> Corpus:
    """Check the data, and encode it unless the cache has it. Any number of processes may call this at once."""
    if isinstance(task, CustomTask):
        return task.load(data, model, seed)
    if data.mix is None:
        return _load_each(data, [data], task, model, seed)[0]
    entries = mix_entries(data)
    corpora = _load_each(data, [entry.data for entry in entries], task, model, seed)
    sources = {entry.name: corpus for entry, corpus in zip(entries, corpora, strict=True)}
    mixture = Mixture.of(sources, [entry.weight for entry in entries])
    report_mixture(mixture)
    return mixture


def _load_each(data: Data, sources: list[Data], task: Task, model: Model, seed: int) -> list[Corpus]:
    """A corpus for each source's settings. They share their tokenizer and their classes."""
    inputs = [_open(source, task) for source in sources]
    limits = model.limits()
    encodings = choose_encodings(data, task, model, limits, inputs)
    id_limit = IdLimit.of(limits.vocab_size)
    corpora = [each.load(task, encoding, seed, id_limit) for each, encoding in zip(inputs, encodings, strict=True)]
    for number, each in enumerate(inputs):
        if each.kind == "answers" and is_conversation(answer_rows(each.readers[0].first)[0]):
            corpora[number] = replace(corpora[number], has_conversations=True)
    if isinstance(inputs[0], CachedInput) and corpora[0].train.store.facts["labels"]:
        corpora = _with_classes(corpora, limits, inputs[0].readers[0].first.classes)

    if isinstance(task, TextClassification):
        task.check_labels(corpora[0])

    tokenizer = encodings[0].tokenizer
    for each, corpus in zip(inputs, corpora, strict=True):
        _check_vocabulary(corpus, limits)
        each.report(corpus)
        if tokenizer and not each.readers and corpus.largest_id >= tokenizer.vocab_size:
            logger.warning(
                "%s holds ids up to %d, so it was not made by the tokenizer %s, which has %d. Set data.tokenizer.",
                *(each.names[0], corpus.largest_id, tokenizer.name, tokenizer.vocab_size),
            )
    if limits.vocab_size is None and not all(each.is_checked_whole for each in inputs):
        id_limit.infer(max(corpus.largest_id for corpus in corpora), tokenizer.vocab_size if tokenizer else 0)
    if data.pack:
        return [pack_corpus(corpus, source, limits) for corpus, source in zip(corpora, sources, strict=True)]
    return corpora


def _open(data: Data, task: Task) -> Input:
    columns = Columns(task.forms_to_read(), data.named_columns(), data.ignore_columns)
    sources = [source for source in find_sources(data, images=isinstance(task, ImageClassification)) if source]
    if any(map(holds_shards, sources)):
        return ShardInput(data, sources, task)  # they start at once, so data.streaming has nothing to add
    if data.streaming:
        return StreamInput(data, sources, columns, task)
    return CachedInput(data, sources, columns)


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


def _with_classes(corpora: list[Corpus], limits: ModelLimits, declared: list[str] | None) -> list[Corpus]:
    """Numbers the classes of all the training rows together. `declared` are those that the first source lists."""
    trained: dict[str, Label] = {}
    seen = []  # the labels of each source's training rows, and of its validation rows
    for corpus in corpora:
        seen += [_labels_in(corpus.train), _labels_in(corpus.val or corpus.train)]
        for name, label in seen[-2].items():
            earlier = trained.get(name, label._replace(rows=0))
            trained[name] = earlier._replace(rows=earlier.rows + label.rows)
    label_names, (_, *classes) = number_classes([trained, *seen], limits.label_names, declared)

    numbered = []
    for corpus, of_train, of_val in zip(corpora, classes[::2], classes[1::2], strict=True):
        train, val = replace(corpus.train, classes=of_train), corpus.val and replace(corpus.val, classes=of_val)
        encoding = replace(corpus.encoding, class_count=len(label_names))
        numbered.append(replace(corpus, encoding=encoding, train=train, val=val, label_names=label_names))
    return numbered


def _labels_in(split: CorpusSplit) -> dict[str, Label]:
    return {name: Label(*fields) for name, fields in split.store.facts["labels"].items()}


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
