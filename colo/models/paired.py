"""Train a model against a frozen one: DPO's reference, or a teacher.

The frozen model becomes a submodule of the one that trains, whose `forward` then computes the task's loss when it is
given one of the task's batches. Any other call, such as those of `generate`, still reaches the model's own forward.
"""

from __future__ import annotations

import functools
import inspect
import logging
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colo.data import Corpus
from colo.data.tokenizer import Pretrained
from colo.errors import ColoError
from colo.kernels.paired_heads import IGNORED, summed_divergence, target_log_probs
from colo.models.built import BuiltModel, ModelSource
from colo.pipeline.outputs import logits_of
from colo.reparam import LoRA, Reparameterization
from colo.reparam.derived import without_adapters
from colo.tasks import DPO, CausalLM, Distill
from colo.tensor import ShardingSpec
from colo.tensor.frozen import FrozenModel
from colo.tensor.modules import wrap_forward
from colo.tensor.shard import WeightSource

logger = logging.getLogger(__name__)

_FROZEN = "frozen"  # the attribute that holds the frozen model
_PREFIX = f"{_FROZEN}.model."


def add_reference(built: BuiltModel, build_again: Callable[[], BuiltModel], reparam: Reparameterization | None) -> None:
    """Make `built` compute DPO's loss against the model that it starts as."""
    assert isinstance(built.task, DPO)
    # Dropout would make the two models differ before any training. TRL turns it off too.
    built.module.eval()
    only_adapters_train = type(reparam) is LoRA and not reparam.heads
    if only_adapters_train:
        built.frozen_flops = built.flops_per_token
    else:
        _add_frozen(built, build_again())
    _tap_head(built.module)
    wrap_forward(built.module, functools.partial(_preference_loss, built.module, built.task.beta))


def add_teacher(built: BuiltModel, source: ModelSource, seed: int) -> None:
    """Make `built` compute its divergence from the model of `source`."""
    assert isinstance(built.task, Distill)
    if built.corpus:
        _require_same_tokens(source, built.corpus)
    teacher = source.build(CausalLM(), built.corpus, seed)
    classes = [len(head.weight) for each in (built, teacher) if (head := _head_of(each.module)) is not None]
    if len(set(classes)) > 1:
        raise ColoError(_other_vocabulary(*classes))
    _add_frozen(built, teacher)
    built.teacher = teacher
    _tap_head(built.module)
    wrap_forward(built.module, functools.partial(_distillation_loss, built.module, built.task.temperature))


def _other_vocabulary(student: int, teacher: int) -> str:
    return (
        f"The model predicts {student:,} tokens and task.teacher {teacher:,}, so their distributions cannot be "
        f"compared. If they share a tokenizer, add +model.config.vocab_size={teacher} to grow a smaller student."
    )


def _require_same_tokens(source: ModelSource, corpus: Corpus) -> None:
    """Both models read the same ids, which must mean the same to them."""
    limits = source.limits()
    if limits.max_positions and not limits.can_extrapolate and corpus.seq_len > limits.max_positions:
        raise ColoError(f"task.teacher has {limits.max_positions} positions. Use data.seq_len={limits.max_positions}.")
    own = corpus.encoding.tokenizer
    if own is None or source.tokenizer_source is None:
        return
    theirs = Pretrained(source.tokenizer_source, limits.trust_remote_code).as_transformers().get_vocab()
    for token, number in own.as_transformers().get_vocab().items():
        if theirs.get(token) != number:
            raise ColoError(
                f"task.teacher has another tokenizer than the run's, {own.name}: it does not know {token!r} as "
                f"{number}. Choose a teacher of the model's family, or set data.tokenizer={source.tokenizer_source}."
            )


def _add_frozen(built: BuiltModel, frozen: BuiltModel) -> None:
    if hasattr(built.module, _FROZEN):
        raise ColoError(
            f"task={built.task.name} keeps its second model as `{_FROZEN}`. Rename that attribute of yours."
        )
    _tap_head(frozen.module)
    built.module.add_module(_FROZEN, FrozenModel(frozen.module))
    built.weights = _BothWeights(built.weights, frozen.weights)
    built.frozen_flops = frozen.flops_per_token


class _BothWeights(WeightSource):
    """The starting values of the model that trains, and of the frozen one inside it. One with real weights has none."""

    def __init__(self, trained: Any, frozen: Any) -> None:
        self._trained = trained
        self._frozen = frozen
        # As `StartingWeights` has them, so that checkpoints still leave out a LoRA's base.
        self.conversions = getattr(trained, "conversions", None)
        self.new_names = getattr(trained, "new_names", [])

    def __call__(self, name: str) -> Tensor:
        return self._source_of(name)(name.removeprefix(_PREFIX))

    def read_share(self, name: str, spec: ShardingSpec) -> Tensor:
        source = self._source_of(name)
        if isinstance(source, WeightSource):
            return source.read_share(name.removeprefix(_PREFIX), spec)
        return super().read_share(name, spec)

    def _source_of(self, name: str) -> Any:
        return self._frozen if name.startswith(_PREFIX) else self._trained


# The two losses


def _preference_loss(model: Any, beta: float, forward: Callable[..., Any], *args: Any, **batch: Any) -> Any:
    """TRL's sigmoid loss. Padding is on the right, where a causal model cannot see it, so no mask is needed."""
    if "rejected_input_ids" not in batch:
        return forward(*args, **batch)
    # Each pair's two answers lie side by side, so that cutting between rows keeps them together.
    ids = torch.stack([batch["input_ids"], batch["rejected_input_ids"]], 1).flatten(0, 1)
    labels = _next_labels(torch.stack([batch["labels"], batch["rejected_labels"]], 1).flatten(0, 1))

    has_copy = hasattr(model, _FROZEN)
    reference = model.frozen.model if has_copy else model
    with torch.no_grad(), nullcontext() if has_copy else without_adapters():
        before = _log_probs(reference, reference if has_copy else forward, ids, labels)
    now = _log_probs(model, forward, ids, labels)

    # The difference comes before the sum, since two large sums would lose the digits in which they differ.
    chosen, rejected = (beta * (now - before).sum(1)).view(-1, 2).unbind(1)
    margins = chosen - rejected
    return {
        "loss": -F.logsigmoid(margins).mean(),
        "margin": margins.mean(),
        "accuracy": (margins > 0).float().mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }


def _log_probs(model: nn.Module, call: Callable[..., Any], ids: Tensor, labels: Tensor) -> Tensor:
    """[rows, length]: of each next token that is a target, and 0 elsewhere."""
    output = _run(model, call, ids)
    if isinstance(output, _Unprojected):
        return target_log_probs(*output, labels)
    picked = output.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return picked.where(labels != IGNORED, 0.0)


def _distillation_loss(model: Any, temperature: float, forward: Callable[..., Any], *args: Any, **batch: Any) -> Any:
    if "distilled" not in batch:
        return forward(*args, **batch)
    ids = batch["input_ids"]
    counted = batch["distilled"]
    with torch.no_grad():
        teacher = _run(model.frozen.model, model.frozen.model, ids)
    student = _run(model, forward, ids)

    if isinstance(student, _Unprojected) and isinstance(teacher, _Unprojected):
        total = summed_divergence(*student, *teacher, counted, temperature)
    else:
        with torch.no_grad():
            log_teacher = (_whole_logits(teacher) / temperature).log_softmax(-1)
        log_student = (_whole_logits(student) / temperature).log_softmax(-1)
        if log_student.shape[-1] != log_teacher.shape[-1]:
            raise ColoError(_other_vocabulary(log_student.shape[-1], log_teacher.shape[-1]))
        total = (log_teacher.exp() * (log_teacher - log_student)).sum(-1).where(counted, 0.0).sum()
    return {"loss": total * temperature**2 / counted.sum()}


def _next_labels(labels: Tensor) -> Tensor:
    """What each position predicts."""
    return F.pad(labels, (0, 1), value=IGNORED)[:, 1:]


# Running a model up to its output projection


class _Unprojected(NamedTuple):
    """Logits that have not been computed."""

    x: Tensor  # [rows, length, features]
    weight: Tensor
    bias: Tensor | None


# While `_run` calls a model, the last list gets its head's input and the stand-in that the head has answered with.
_taps: list[list[tuple[Tensor, Tensor]]] = []
# The heads after which a model changes the logits, as one that caps or scales them does.
_followed_heads: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _head_of(model: Any) -> nn.Linear | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return head if isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward else None


def _tap_head(model: nn.Module) -> None:
    if (head := _head_of(model)) is not None:
        wrap_forward(head, functools.partial(_tapped, head.out_features))


def _tapped(classes: int, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not _taps:
        return forward(x)
    stand_in = x.new_zeros((1, 1, classes), dtype=torch.float32)
    _taps[-1].append((x, stand_in))
    return stand_in


def _run(model: nn.Module, call: Callable[..., Any], ids: Tensor) -> _Unprojected | Tensor:
    """The model's logits [rows, length, classes], left uncomputed if they are just its head's result."""
    inputs = {"input_ids": ids}
    for name, parameter in inspect.signature(model.forward).parameters.items():
        if parameter.default is parameter.empty and name in ("labels", "attention_mask"):  # of a user's own model
            inputs[name] = ids if name == "labels" else torch.ones_like(ids)

    head = _head_of(model)
    if head is not None and head not in _followed_heads and "labels" not in inputs:
        _taps.append([])
        try:
            logits = logits_of(call, inputs)
        finally:
            seen = _taps.pop()
        if len(seen) == 1 and logits is seen[0][1] and seen[0][0].shape[:2] == ids.shape:
            return _Unprojected(seen[0][0], head.weight, head.bias)
        _followed_heads.add(head)
        logger.info("%s changes its logits after its head, so this loss has to build them whole.", type(model).__name__)

    logits = logits_of(call, inputs).float()
    if logits.shape[1] == ids.shape[1]:
        return logits
    return F.pad(logits, (0, 0, 0, 1))  # the model has dropped the last position, which predicts nothing


def _whole_logits(output: _Unprojected | Tensor) -> Tensor:
    return F.linear(*output).float() if isinstance(output, _Unprojected) else output
