"""Reading a transformers config, whose fields differ from family to family, and checking a user's changes to it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from colo.errors import ColoError


def label_names(config: Any) -> tuple[str, ...] | None:
    """The classes that the model was made for. Every config has an `id2label`, but only a classifier's counts."""
    names = tuple(str(name) for _, name in sorted((config.id2label or {}).items()))
    if config.architectures:
        heads = ("SequenceClassification", "ImageClassification", "TokenClassification")
        is_classifier = any(name.endswith(heads) for name in config.architectures)
    else:
        is_classifier = names != ("LABEL_0", "LABEL_1")  # the default
    if is_classifier and len(names) > 1:
        return names
    return None


def image_size(vision_config: Any) -> tuple[int, int] | None:
    """Height and width. A config gives one number for a square."""
    size = getattr(vision_config, "image_size", None)
    if isinstance(size, int):
        return size, size
    if size:
        return size[0], size[1]
    return None


def check_keys(config: Any, changes: Mapping[str, Any], prefix: str) -> None:
    """Refuses a misspelt key, which transformers would accept and ignore."""
    for key, value in changes.items():
        if not hasattr(config, key):
            close = get_close_matches(key, list(config.to_dict()), n=3, cutoff=0.5)
            hint = f"Did you mean {' or '.join(close)}?" if close else "See the model's config.json."
            raise ColoError(f"{prefix}.{key} is not a setting of a {config.model_type} model. {hint}")
        if key in config.sub_configs and isinstance(value, Mapping):
            check_keys(getattr(config, key), value, f"{prefix}.{key}")


def merged(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to one entry of a dict, such as `rope_parameters`, keeps the others."""
    values = {}
    for key, value in changes.items():
        current = getattr(config, key)
        if isinstance(current, dict) and isinstance(value, Mapping):
            values[key] = {**current, **value}
        else:
            values[key] = value
    return values
