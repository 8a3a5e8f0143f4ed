"""Carrying a multimodal model's processor over to the export. Training on text leaves it as it was."""

import json
import shutil
from pathlib import Path
from typing import Any

_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_OLD_TEMPLATE = "chat_template.json"  # a processor's own chat template, which it prefers to the tokenizer's


def copy_processor(source: Path, export: Path) -> None:
    """Copies the processor's files, if `source` has any. Call it once the tokenizer is saved.

    The processor is not loaded and saved again, since loading it may need torchvision.
    """
    configs = [source / name for name in _CONFIGS if (source / name).is_file()]
    if not configs:
        return
    files = list(configs)
    if any('"auto_map"' in path.read_text(encoding="utf-8") for path in configs):
        files += source.glob("*.py")  # the processor's code comes with the model, and may import its other files
    # It would hide a template that the run has set, and that the model has now learnt.
    if (source / _OLD_TEMPLATE).is_file() and _tokenizer_template(source) == _tokenizer_template(export):
        files.append(source / _OLD_TEMPLATE)
    for path in files:
        if not (export / path.name).exists():
            shutil.copyfile(path, export / path.name)


def _tokenizer_template(folder: Path) -> Any:
    """The chat template of the tokenizer in `folder`, from either of the two places where it may be."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    if (folder / "tokenizer_config.json").is_file():
        return json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    return None
