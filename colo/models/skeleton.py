"""Hugging Face models with their parameters on meta, and the initial value of any one parameter.

A tensor on the meta device has a shape and no memory, so a model of any size can be built and planned for. Its values
come later, one parameter at a time, and each depends only on the seed and its name. That is why every layout starts
from the same weights.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from colo.models.modes import set_train_mode

# transformers' initialisers pass over a tensor with this attribute. That is their protocol, and colo never reads it.
_DONE = "_is_hf_initialized"


@contextmanager
def seeded(seed: int, name: str | None = None) -> Iterator[None]:
    """Seeds torch's CPU generator for a while. Each `name` has a stream of its own."""
    if name is not None:
        seed = xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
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
        model, _ = self.build_with_order()
        return model

    def build_with_order(self, stream: str = "buffers", real: int | None = None) -> tuple[Any, list[nn.Parameter]]:
        """The model, and its parameters in the order in which its constructors made them.

        Each parameter moves to meta as it is registered, apart from number `real`. `torch.device("meta")` would move
        the buffers too, and lose the values that no checkpoint holds, such as rotary frequencies.
        """
        from transformers.initialization import guard_torch_init_functions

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
    """Gives `name` a parameter of its own on meta, in place of the one that it shares."""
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
        self.model, self._made = blueprint.build_with_order()
        for parameter in self._made:
            setattr(parameter, _DONE, True)

    def __call__(self, name: str) -> Tensor:
        name = self.model.all_tied_weights_keys.get(name, name)
        value = self._by_the_models_rules(name)
        if value.sum().isnan():
            return self._by_its_constructor(name)
        return value

    def _by_the_models_rules(self, name: str) -> Tensor:
        """Runs `_init_weights` with this one parameter real. It stays NaN if no rule covers it."""
        from transformers import PreTrainedModel
        from transformers.initialization import guard_torch_init_functions

        # Each module from the root down to the parameter's owner, with the nearest transformers model at or above it.
        *path, leaf = name.split(".")
        owner = nearest_model = self.model
        chain = [(owner, nearest_model)]
        for child in path:
            owner = getattr(owner, child)
            if isinstance(owner, PreTrainedModel):
                nearest_model = owner
            chain.append((owner, nearest_model))

        placeholder = getattr(owner, leaf)
        setattr(owner, leaf, nn.Parameter(torch.full(placeholder.shape, torch.nan), requires_grad=False))
        try:
            with seeded(self.blueprint.seed, name), torch.no_grad(), guard_torch_init_functions():
                for module, model in reversed(chain):  # children before parents, as transformers does
                    model._init_weights(module)
            return getattr(owner, leaf).detach()
        finally:
            setattr(owner, leaf, placeholder)

    def _by_its_constructor(self, name: str) -> Tensor:
        """Builds the model again with this one parameter real, and takes the value that it is made with."""
        placeholder = self.model.get_parameter(name)
        number = next(index for index, parameter in enumerate(self._made) if parameter is placeholder)
        model, _ = self.blueprint.build_with_order(stream=name, real=number)
        return model.get_parameter(name).detach()
