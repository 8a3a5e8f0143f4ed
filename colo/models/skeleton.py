"""Hugging Face models with their parameters on meta, and the initial value of any one parameter."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from colo.models.modes import set_train_mode

# transformers' initialisers pass over a tensor with this attribute.
_DONE = "_is_hf_initialized"


@contextmanager
def seeded(seed: int, name: str | None = None) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            seed if name is None else xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode())
        )
        yield


def _meta_like(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)


@dataclass
class Blueprint:
    """Builds the same model any number of times. `untied` names weights that the checkpoint keeps apart."""

    auto_class: Any
    config: Any
    trust_remote_code: bool
    seed: int
    untied: tuple[str, ...] = ()

    def build(self) -> Any:
        """The model with its parameters on meta and its buffers real."""
        return self._build("buffers")[0]

    def _build(self, stream: str, real: int | None = None) -> tuple[Any, list[nn.Parameter]]:
        made: list[nn.Parameter] = []
        known: set[int] = set()

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if id(parameter) in known:
                return
            if len(made) != real:
                # Swapping in place keeps the ties of a parameter that is registered twice.
                torch.utils.swap_tensors(parameter, _meta_like(parameter))
                setattr(parameter, _DONE, True)
            made.append(parameter)
            known.add(id(parameter))

        from transformers.initialization import guard_torch_init_functions

        hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
        try:
            with seeded(self.seed, stream), guard_torch_init_functions():
                model = self.auto_class.from_config(
                    copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=self.trust_remote_code
                )
        finally:
            hook.remove()
        for name in self.untied:
            untie(model, name)
        for parameter in made:
            vars(parameter).pop(_DONE, None)
        set_train_mode(model)
        return model, made


def untie(model: Any, name: str) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, _meta_like(model.get_parameter(name)))
    model.all_tied_weights_keys.pop(name, None)


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a checkpoint holds, under all their names."""
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in saved}


class Initializer:
    """Gives each parameter a value that depends on the seed and its name alone, by the model's own rules.

    It works on a model of its own, since the one being trained has its parameters replaced.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.model, self._made = blueprint._build("buffers")
        for parameter in self._made:
            setattr(parameter, _DONE, True)

    def __call__(self, name: str) -> Tensor:
        from transformers import PreTrainedModel
        from transformers.initialization import guard_torch_init_functions

        name = self.model.all_tied_weights_keys.get(name, name)
        *path, leaf = name.split(".")
        chain = list(itertools.accumulate(path, getattr, initial=self.model))
        placeholder = getattr(chain[-1], leaf)
        value = nn.Parameter(torch.full(placeholder.shape, torch.nan), requires_grad=False)
        setattr(chain[-1], leaf, value)
        try:
            # As transformers does: children before parents, each by the rules of the nearest model above it.
            with seeded(self.blueprint.seed, name), torch.no_grad(), guard_torch_init_functions():
                for depth in reversed(range(len(chain))):
                    ruler = next(each for each in chain[depth::-1] if isinstance(each, PreTrainedModel))
                    ruler._init_weights(chain[depth])
            result = getattr(chain[-1], leaf).detach()
        finally:
            setattr(chain[-1], leaf, placeholder)
        if result.sum().isnan():
            # No rule covers it, so its constructor's value stands: build again with this one parameter real.
            index = next(i for i, parameter in enumerate(self._made) if parameter is placeholder)
            return self.blueprint._build(name, real=index)[0].get_parameter(name).detach()
        return result
