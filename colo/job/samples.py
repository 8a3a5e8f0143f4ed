"""`train.prompts`: what the model writes for the user's own prompts, at each evaluation."""

from __future__ import annotations

from itertools import takewhile

import torch

from colo.job.run import Run
from colo.tasks import Seq2Seq
from colo.tasks.base import pad, tokenizer_of
from colo.tasks.prompts import encode_prompts


def log_samples(run: Run) -> None:
    """Collective. Does nothing for a run without prompts."""
    prompts = run.job.train.prompts
    completions = complete_prompts(run, run.job.train.sample_tokens)
    if run.records.tracker is not None:
        run.records.tracker.log_samples(run.engine.steps, list(zip(prompts, completions, strict=True)))


def complete_prompts(run: Run, most_tokens: int) -> list[str]:
    """Collective. The greedy continuation of each prompt, up to the token that ends an answer or a document."""
    if not run.job.train.prompts:
        return []
    encoding = run.corpus.encoding
    tokenizer = tokenizer_of(encoding)
    rows = encode_prompts(run.job.train.prompts, run.job.task, run.corpus)
    ids = pad(rows, encoding.pad_id)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    stops = [token for token in (tokenizer.eos_id, *run.corpus.stop_token_ids) if token is not None]

    # A decoder-only model writes after the prompts, and an encoder-decoder after its start token.
    start = 1 if isinstance(run.job.task, Seq2Seq) else ids.shape[1]
    new_tokens = min(most_tokens, encoding.seq_len - start)
    written = run.engine.generate(ids, mask, max_new_tokens=new_tokens, stop_token_ids=stops)
    completions = []
    for prompt, row in zip(rows, written[:, start:].tolist(), strict=True):
        tokens = list(takewhile(lambda token: token not in stops, row))
        # Some tokenizers drop the space before a text's first word, so the prompt is decoded along with it.
        context = [] if isinstance(run.job.task, Seq2Seq) else prompt.tolist()
        completions.append(tokenizer.decode(context + tokens)[len(tokenizer.decode(context)) :])
    return completions
