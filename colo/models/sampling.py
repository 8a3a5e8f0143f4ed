"""The closing sample: a continuation of a row that the model was not trained on, where there is one."""

from typing import Any

import torch
from torch import Tensor, nn

from colo.data import Corpus
from colo.data.corpus import IGNORE
from colo.host import limits as host_limits
from colo.models.skeleton import seeded
from colo.tasks import CausalLM, Seq2Seq, Task
from colo.tasks.base import logits_of, tokenizer_of

TEMPERATURE = 0.8
TOP_K = 40
_PROMPT_TOKENS = 16
_SECONDS = 20  # after which `generate` stops with what it has


def is_possible(task: Task, corpus: Corpus, parameters: int) -> bool:
    """Whether the model writes text, and its fp32 weights take less than a quarter of the host's memory."""
    writes_text = isinstance(task, CausalLM | Seq2Seq) and corpus.encoding.tokenizer is not None
    return writes_text and 4 * parameters < host_limits.memory_bytes() / 4


def _prompt(corpus: Corpus) -> Tensor:
    """The ids to continue, as [1, length]: a whole source text, a question, or the start of a passage."""
    batch = next(corpus.val_batches(1), None) or corpus.train_batch(0, 1)
    ids = batch["input_ids"]
    if isinstance(corpus.task, Seq2Seq):
        return ids
    if corpus.encoding.kind == "answers":
        is_target = batch["labels"][0] != IGNORE
        length = int(is_target.int().argmax())  # up to the first target
    else:
        length = min(_PROMPT_TOKENS, ids.shape[1] // 2)
    return ids[:, : max(1, length)]


def _tokens_before_output(corpus: Corpus, prompt: Tensor) -> int:
    """A decoder-only model writes after the prompt, and an encoder-decoder after its start token."""
    return 1 if isinstance(corpus.task, Seq2Seq) else prompt.shape[1]


def _new_tokens(corpus: Corpus, prompt: Tensor) -> int:
    """A few lines, and no further than the positions that the model was trained on."""
    wanted = 200 if tokenizer_of(corpus.encoding).name in ("bytes", "chars") else 48
    room = corpus.seq_len - _tokens_before_output(corpus, prompt)
    return max(1, min(wanted, room))


def generate(model: Any, corpus: Corpus, seed: int) -> str:
    """Text from a transformers model. A translation is decoded greedily, and other text is sampled."""
    tokenizer = tokenizer_of(corpus.encoding)
    prompt = _prompt(corpus)
    translating = isinstance(corpus.task, Seq2Seq)
    options: dict[str, Any] = {"do_sample": False}
    if not translating:
        options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K}
    with seeded(seed, "sample"):
        # Lengths and beams are all given, so that the model's own generation_config.json cannot change them.
        ids = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_length=_tokens_before_output(corpus, prompt) + _new_tokens(corpus, prompt),
            max_new_tokens=None,
            min_length=0,
            num_beams=1,
            max_time=_SECONDS,
            pad_token_id=corpus.encoding.pad_id,
            use_cache=True,
            **options,
        )[0].tolist()
    if translating:
        return f"{tokenizer.decode(prompt[0].tolist())}\n-> {tokenizer.decode(ids[1:])}"
    return tokenizer.decode(ids)


def generate_from_logits(module: nn.Module, corpus: Corpus, seed: int) -> str | None:
    """Text from a custom model, which knows only `forward`. None if that returns no logits."""
    if not isinstance(corpus.task, CausalLM):
        return None
    tokenizer = tokenizer_of(corpus.encoding)
    prompt = _prompt(corpus)

    # Rows keep the length that the model was trained on, since it may know no other. The prompt and each new token
    # overwrite the start of one such row, and a causal model does not see what comes after them.
    batch = corpus.example_batch(1)
    ids = batch["input_ids"]  # [1, row length]
    length = prompt.shape[1]
    ids[:, :length] = prompt
    longest = min(length + _new_tokens(corpus, prompt), ids.shape[1])
    with seeded(seed, "sample"), torch.no_grad():
        while length < longest:
            logits = logits_of(module(**batch))  # [1, row length, vocabulary]
            if logits is None or logits.ndim != 3 or logits.shape[1] < length:
                return None
            token = _draw(logits[0, length - 1])
            ids[0, length] = token
            length += 1
            if token in (tokenizer.eos_id, *corpus.stop_token_ids):
                break
    return tokenizer.decode(ids[0, :length].tolist())


def _draw(logits: Tensor) -> int:
    """One token, by top-k sampling from logits of shape [vocabulary]."""
    best = logits.float().topk(min(TOP_K, len(logits)))
    probabilities = (best.values / TEMPERATURE).softmax(0)
    return int(best.indices[torch.multinomial(probabilities, 1)])
