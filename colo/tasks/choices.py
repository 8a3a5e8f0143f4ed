"""Chooses how rows are encoded: the tokenizer and its chat template, the longest row, the padding, the image format."""

import json
import logging
import string
import sys
from dataclasses import replace
from pathlib import Path

from colo.data.corpus import Encoding
from colo.data.grey_levels import GreyRange
from colo.data.settings import Data
from colo.data.text import open_text
from colo.data.tokenizer import Bytes, Chars, Pretrained, Tokenizer
from colo.errors import ColoError
from colo.tasks.base import Model, ModelLimits, Task
from colo.tasks.classification import ImageClassification
from colo.tasks.inputs import Input
from colo.tasks.language import CausalLM, Seq2Seq
from colo.tasks.reader import Reader

logger = logging.getLogger(__name__)

PACKED_SEQ_LEN = 128


def choose_encodings(data: Data, task: Task, model: Model, limits: ModelLimits, inputs: list[Input]) -> list[Encoding]:
    """One for each source. They share a tokenizer or an image format, and the id that pads."""
    readers = [reader for each in inputs for reader in each.readers]
    if data.chat_template and not isinstance(task, CausalLM):
        raise ColoError(f"task={task.name} has no use for data.chat_template. Leave it unset, or use task=causal_lm.")
    if isinstance(task, ImageClassification):
        image = replace(task.image_format(limits, readers[0].first), grey_range=_grey_range(readers))
        return [Encoding(each.kind, 1, image=image) for each in inputs]

    text_readers = [reader for reader in readers if reader.first.kind != "ids"]
    tokenizer = _choose_tokenizer(data, task, model, limits, text_readers)
    if data.chat_template and all(each.kind != "answers" for each in inputs):
        logger.warning("These rows are not conversations, so data.chat_template changes nothing that is trained on.")
    pad_id = _pad_id(bool(text_readers), tokenizer, limits)
    encodings = []
    for each in inputs:
        seq_len = choose_seq_len(each.data, limits, each.usual_seq_len or _usual_seq_len(each.kind, task, limits))
        if tokenizer and each.kind != "ids" and seq_len <= len(tokenizer.prefix) + len(tokenizer.suffix):
            raise ColoError(f"data.seq_len={seq_len} has room only for the tokenizer's special tokens. Raise it.")
        if tokenizer is None and each.kind == "packed" and not isinstance(task, CausalLM):
            raise ColoError(
                f"task={task.name} needs the special tokens of the tokenizer that made {each.names[0]}. "
                "Name it in data.tokenizer."
            )
        encodings.append(Encoding(each.kind, seq_len, pad_id, limits.vocab_size, tokenizer))
        task.check(encodings[-1])
    return encodings


def choose_seq_len(data: Data, limits: ModelLimits, usual: int) -> int:
    """`data.seq_len` if the model can take it. Unset, it is `usual`, or the model's positions if those are fewer."""
    if data.seq_len is None:
        return min(usual, limits.max_positions or usual)
    if limits.max_positions and data.seq_len > limits.max_positions:
        problem = f"data.seq_len={data.seq_len} is more than the model's {limits.max_positions} positions."
        if not limits.can_extrapolate:
            raise ColoError(f"{problem} Use data.seq_len={limits.max_positions} or less.")
        logger.warning("%s Its rotary positions go on, but it has not seen them.", problem)
    return data.seq_len


def _usual_seq_len(kind: str, task: Task, limits: ModelLimits) -> int:
    if kind == "packed":
        return PACKED_SEQ_LEN
    if kind == "ids":
        return limits.max_positions or sys.maxsize
    return task.longest_row


def _pad_id(has_text: bool, tokenizer: Tokenizer | None, limits: ModelLimits) -> int:
    """The model's padding token, or the tokenizer's, or its end token: the first that the model can embed."""
    if limits.vocab_size:
        vocab_size = limits.vocab_size
    elif tokenizer and has_text:
        vocab_size = tokenizer.vocab_size
    else:
        # A model that says nothing of its vocabulary, and is given ready-made ids, is sure to have only the id 0.
        return 0
    candidates = [limits.pad_id]
    if tokenizer:
        candidates += [tokenizer.pad_id, tokenizer.eos_id]
    for candidate in candidates:
        if isinstance(candidate, int) and 0 <= candidate < vocab_size:
            return candidate
    return 0


def _grey_range(readers: list[Reader]) -> GreyRange:
    ranges = [reader.grey_range() for reader in readers]
    return GreyRange(min(each.lowest for each in ranges), max(each.highest for each in ranges))


def _choose_tokenizer(
    data: Data, task: Task, model: Model, limits: ModelLimits, readers: list[Reader]
) -> Tokenizer | None:
    """`readers` are those of text. With ids alone it is None, unless there is a tokenizer to put in the export."""
    has_ids = not readers
    template = None
    if data.chat_template not in (None, "model"):
        template = _read_template(str(data.chat_template), limits)

    tokenizer: Tokenizer | None
    if data.tokenizer == "bytes":
        tokenizer = Bytes()
    elif data.tokenizer == "chars":
        tokenizer = None if has_ids else _chars(task, readers, template)
    elif data.tokenizer not in ("auto", "model"):
        tokenizer = _pretrained(data.tokenizer, limits)
    elif model.tokenizer_source:
        tokenizer = Pretrained(model.tokenizer_source, limits.trust_remote_code)
    elif data.tokenizer == "model":
        raise ColoError("data.tokenizer=model, but the model has no tokenizer files. Use auto, bytes or chars.")
    else:
        tokenizer = None if has_ids else Bytes()

    if tokenizer and data.chat_template:
        if template is None and not tokenizer.has_chat_template:
            raise ColoError(f"data.chat_template=model, but the tokenizer {tokenizer.name} has none. Give a file.")
        tokenizer.use_chat_template(template or tokenizer.as_transformers().chat_template)
    return tokenizer


def _pretrained(name: str, limits: ModelLimits) -> Pretrained:
    folder = Path(name).expanduser()
    return Pretrained(str(folder.absolute()) if folder.exists() else name, limits.trust_remote_code)


def _chars(task: Task, readers: list[Reader], template: str | None) -> Chars:
    alphabet = "".join(reader.alphabet() for reader in readers)
    if isinstance(task, Seq2Seq):
        alphabet += task.prefix
    if template:
        # A template writes its own text, and JSON.
        alphabet += template + string.printable
    is_packed_for_causal_lm = all(reader.first.kind == "packed" for reader in readers) and isinstance(task, CausalLM)
    return Chars(alphabet, specials=not is_packed_for_causal_lm)


def _read_template(given: str, limits: ModelLimits) -> str:
    """`data.chat_template` is a template's text, its file, or a tokenizer to borrow one from."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    if path.is_file():
        template = _read_template_file(path)
    else:
        try:
            template = _pretrained(given, limits).as_transformers().chat_template
        except ColoError:
            template = None
    if not template or (isinstance(template, str) and "messages" not in template):
        raise ColoError(
            f"data.chat_template={given} gives no chat template (looking from {Path.cwd()}). Give a Jinja file that "
            "writes `messages`, the folder or hub id of a tokenizer that has one, or `model` for the tokenizer's own."
        )
    return template


def _read_template_file(path: Path) -> str | None:
    with open_text(path, None) as stream:
        text = stream.read()
    if path.suffix.lower() != ".json":
        return text
    # As in tokenizer_config.json.
    try:
        template = json.loads(text)["chat_template"]
    except (ValueError, KeyError, TypeError):
        return None
    return template if isinstance(template, str) else None
