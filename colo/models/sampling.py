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

TEMPERATURE, TOP_K = 0.8, 40
_PROMPT_TOKENS = 16
_SECONDS = 20


def is_possible(task: Task, corpus: Corpus, parameters: int) -> bool:
    writes_text = isinstance(task, CausalLM | Seq2Seq) and corpus.encoding.tokenizer is not None
    return writes_text and 4 * parameters < host_limits.memory_bytes() / 4


def _prompt(corpus: Corpus) -> Tensor:
    batch = next(corpus.val_batches(1), None) or corpus.train_batch(0, 1)
    ids = batch["input_ids"]
    if isinstance(corpus.task, Seq2Seq):
        return ids
    if corpus.encoding.kind == "answers":
        return ids[:, : max(1, int((batch["labels"][0] != IGNORE).int().argmax()))]
    return ids[:, : max(1, min(_PROMPT_TOKENS, ids.shape[1] // 2))]


def _new_tokens(corpus: Corpus, prompt: Tensor) -> int:
    """A few lines, and no further than the positions that the model was trained on."""
    wanted = 200 if tokenizer_of(corpus.encoding).name in ("bytes", "chars") else 48
    used = 1 if isinstance(corpus.task, Seq2Seq) else prompt.shape[1]
    return max(1, min(wanted, corpus.seq_len - used))


def generate(model: Any, corpus: Corpus, seed: int) -> str:
    tokenizer = tokenizer_of(corpus.encoding)
    prompt = _prompt(corpus)
    translating = isinstance(corpus.task, Seq2Seq)
    options = {"do_sample": False} if translating else {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K}
    with seeded(seed, "sample"):
        ids = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_length=_new_tokens(corpus, prompt) + (1 if translating else prompt.shape[1]),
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
    """For a custom model, which knows only `forward`; None if that returns no logits."""
    if not isinstance(corpus.task, CausalLM):
        return None
    tokenizer = tokenizer_of(corpus.encoding)
    prompt = _prompt(corpus)
    start, count = prompt.shape[1], _new_tokens(corpus, prompt)
    # Rows keep the length that the model was trained on, since it may know no other.
    batch = corpus.example_batch(1)
    ids = batch["input_ids"]
    ids[:, :start] = prompt
    stop = start
    with seeded(seed, "sample"), torch.no_grad():
        while stop < min(start + count, ids.shape[1]):
            logits = logits_of(module(**batch))
            if logits is None or logits.ndim != 3 or logits.shape[1] < stop:
                return None
            best = logits[0, stop - 1].float().topk(min(TOP_K, logits.shape[-1]))
            ids[0, stop] = best.indices[torch.multinomial((best.values / TEMPERATURE).softmax(0), 1)]
            stop += 1
            if ids[0, stop - 1] in (tokenizer.eos_id, *corpus.stop_token_ids):
                break
    return tokenizer.decode(ids[0, :stop].tolist())
