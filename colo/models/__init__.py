"""Where models come from: a built-in one, Hugging Face, or the user's own code.

Start with `built`: a `ModelSource` (`tiny`, `huggingface` or `custom`) makes a `BuiltModel` for the trainer. A Hugging
Face model is built on meta by `transformer` and `skeleton`. `weights` then gives each weight's starting value, from the
files that `files` reads, and `saving` turns the trained weights back into their stored form.
`peft_adapter` and `merging` add a PEFT adapter to those starting values.
"""

from colo.models.built import BuiltModel, ModelSource
from colo.models.custom import Custom
from colo.models.huggingface import HuggingFace
from colo.models.tiny import Tiny

__all__ = ["BuiltModel", "Custom", "HuggingFace", "ModelSource", "Tiny"]
