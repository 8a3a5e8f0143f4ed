"""The folders of an earlier run, as places to start from."""

from pathlib import Path

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.models.files import WeightFiles
from colo.models.weights import name_some


def is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").is_file() and not (folder / "config.json").is_file()


def export_of(folder: Path, setting: str) -> Path:
    """The export in a run's folder. Any other folder is returned as it is. `setting` is the key and value as typed."""
    is_run = any((folder / name).exists() for name in ("export", "summary.json", "checkpoints"))
    is_model = any(any(folder.glob(pattern)) for pattern in ("*config.json", "*.safetensors"))
    if is_model or not is_run:
        return folder
    if (folder / "export").is_dir():
        return folder / "export"
    checkpoints = sorted(path for path in folder.glob("checkpoints/step-*") if not path.suffix)
    if checkpoints:
        raise ColoError(
            f"{setting} is a run with no export yet. Name one of its checkpoints, such as {checkpoints[-1]}."
        )
    raise ColoError(f"{setting} is a run with no export and no checkpoint. Name a run that has trained.")


@torch.no_grad()
def load_into(module: nn.Module, files: WeightFiles, setting: str) -> list[str]:
    """Copies tensors into a real module by name, one at a time. Returns notices of those that either side lacks."""
    model = type(module).__name__
    state = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    loaded: dict[Tensor, str] = {}  # a tied weight is one tensor, and may be stored under any of its names
    for name, tensor in state.items():
        if name not in files.entries:
            continue
        value = files.read(name)
        if value.shape != tensor.shape:
            raise ColoError(
                f"{name} is {list(value.shape)} in {setting}, but {list(tensor.shape)} in {model}. "
                "Give the model the sizes that it had, or another name to a layer that is to start anew."
            )
        if tensor in loaded and not torch.equal(tensor, value.to(tensor)):
            raise ColoError(f"{model} ties {name} to {loaded[tensor]}, but they differ in {setting}. Untie them.")
        tensor.copy_(value)
        loaded[tensor] = name

    unused = [key for key in files.entries if key not in state]
    if not loaded:
        raise ColoError(
            f"{setting} holds {name_some(unused)}, and {model} has {name_some(state)}. "
            "No name is in both: use the model that the run trained."
        )
    notices = []
    if missing := [name for name, tensor in state.items() if tensor not in loaded]:
        notices.append(f"Not in {setting}, so left as the constructor made them: {name_some(missing)}.")
    if unused:
        notices.append(f"In {setting}, but not used by {model}: {name_some(unused)}.")
    return notices
