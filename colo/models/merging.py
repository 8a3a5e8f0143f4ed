"""Laying a PEFT adapter over its base model's stored weights. Nothing is read until a weight is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from colo.errors import ColoError
from colo.models.conversions import names_in_memory
from colo.models.peft_adapter import ADAPTER_CONFIG, MERGE_IT_YOURSELF, PeftAdapter
from colo.models.stored import StoredWeight


def place(adapter: PeftAdapter, names: Iterable[str], model: Any) -> tuple[dict[str, str], list[str]]:
    """The model's name for each of these names in the adapter, and those that belong to a part that the model lacks.

    Such a part is another task's head, or a vision tower. A name that has no place in a part that the model does have
    is refused, since the model would quietly be another than the adapter's.
    """
    names = list(names)
    placed = names_in_memory(names, model)
    body = model.base_model
    unused = []
    for name in names:
        if name in placed:
            continue
        part = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        if any(getattr(owner, part, None) is not None for owner in (model, body)):
            raise ColoError(
                f"The adapter {adapter.name} changes {name}, which {type(model).__name__} does not have. Check "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}. If that is right: {MERGE_IT_YOURSELF}"
            )
        unused.append(name)
    return placed, unused


def merge(
    adapter: PeftAdapter,
    model: Any,
    stored: dict[str, StoredWeight],
    replacements: Mapping[str, StoredWeight],
    tied_names: Mapping[str, list[str]],
) -> list[str]:
    """Changes `stored` from the base model's weights to the adapted model's. Returns the adapter's unused names.

    `replacements` are the tensors that the adapter holds whole. PEFT adapts a layer and not a weight, so each name of
    a tied weight gets an entry of its own. The caller unties those that then differ.
    """
    layers, unused = place(adapter, adapter.layers, model)
    if not layers:
        raise ColoError(
            f"{type(model).__name__} has none of the layers that the adapter {adapter.name} changes, such as "
            f"{unused[0]}. Check base_model_name_or_path in its {ADAPTER_CONFIG}, and the task."
        )
    for name in (*replacements, *layers.values()):
        names = tied_names.get(name, [])
        if found := next((stored[each] for each in names if each in stored), None):
            stored |= {each: found for each in names if each not in stored}

    for name, weight in replacements.items():
        if not adapter.replaces_module(name):
            # PEFT loads it into the model's own parameter, under all of that one's names.
            stored |= dict.fromkeys(tied_names.get(name, []), weight)
    stored |= replacements

    for own_name, name in layers.items():
        if name not in stored:
            raise ColoError(
                f"The adapter {adapter.name} adapts {name}, which its base model's files lack, or hold in another "
                f"shape. {MERGE_IT_YOURSELF}"
            )
        module = model.get_submodule(name.rpartition(".")[0])
        stored[name] = adapter.merged(adapter.layers[own_name], module, stored[name])
    return unused
