"""Where models come from: a built-in one, Hugging Face, or the user's own code."""

from colo.models.built import BuiltModel, ModelSource
from colo.models.custom import Custom
from colo.models.huggingface import HuggingFace
from colo.models.tiny import Tiny

__all__ = ["BuiltModel", "Custom", "HuggingFace", "ModelSource", "Tiny"]
