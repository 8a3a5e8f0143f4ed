"""A user's prompts as ids, written just as the training rows were."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from colo.data.corpus import IGNORE, Corpus
from colo.data.rows import Row
from colo.data.tokenizer import Chars
from colo.errors import ColoError
from colo.tasks.base import Tally, Task
from colo.tasks.language import CausalLM, Seq2Seq
from colo.tasks.paired import DPO


def encode_prompts(prompts: Sequence[str], task: Task, corpus: Corpus) -> list[np.ndarray]:
    """The ids of each prompt, up to where the model is to go on."""
    if not isinstance(task, CausalLM | Seq2Seq):
        raise ColoError(f"train.prompts needs a model that writes text, and task={task.name} trains none.")
    if corpus.encoding.tokenizer is None:
        raise ColoError("train.prompts needs a tokenizer, and this data is only ids. Set data.tokenizer to their own.")
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        where = f"train.prompts, prompt {number}"
        ids = _encode(prompt, where, task, corpus)
        if not 0 < len(ids) < corpus.encoding.seq_len:
            raise ColoError(f"{where} has {len(ids)} tokens. Give from 1 to {corpus.encoding.seq_len - 1}.")
        encoded.append(ids)
    return encoded


def _encode(prompt: str, where: str, task: Task, corpus: Corpus) -> np.ndarray:
    encoding = corpus.encoding
    tokenizer = encoding.tokenizer
    assert tokenizer is not None
    if isinstance(tokenizer, Chars) and (unknown := set(prompt) - set(tokenizer.alphabet)):
        raise ColoError(f"{where} has {min(unknown)!r}, which is not among the characters of the data.")
    if isinstance(task, CausalLM) and encoding.kind != "answers":
        return np.array([*tokenizer.prefix, *tokenizer.encode([prompt])[0]], np.int64)

    # The prompt is encoded as a training row with some answer, which is then cut off. It can serve as its own answer.
    values: dict[str, object] = {"prompt": prompt, "completion": prompt}
    if corpus.has_conversations:
        values = {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": prompt}]}
    kind = "pairs" if isinstance(task, Seq2Seq) else "answers"
    uncut = replace(encoding, kind=kind, seq_len=encoding.seq_len + 8 * len(prompt) + 4096)
    encoder = CausalLM() if isinstance(task, DPO) else task
    for row in encoder.encode([Row(where, kind, values)], uncut, Tally()):
        if isinstance(task, Seq2Seq):
            return row["input_ids"].astype(np.int64)
        first_target = int(np.argmax(row["labels"] != IGNORE))
        return row["input_ids"][:first_target].astype(np.int64)
    return np.zeros(0, np.int64)  # an empty prompt makes no row
