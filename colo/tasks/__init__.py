"""What a model is trained to do: the rows that each task reads, and the batches that it makes.

Start with `Task` in `base.py`, and then `load_corpus` in `loading.py`, which joins a task to the user's files. The
tasks are in `language.py`, `classification.py`, `tagging.py`, `paired.py` and `custom.py`.
A conversation becomes ids and targets in `chat.py`.
`inputs.py` and `streaming.py` hold the ways in which one source becomes a corpus.
"""

from colo.tasks.base import Task
from colo.tasks.classification import ImageClassification, TextClassification
from colo.tasks.custom import CustomTask
from colo.tasks.language import CausalLM, MaskedLM, Seq2Seq
from colo.tasks.loading import example_batch, load_corpus
from colo.tasks.paired import DPO, Distill
from colo.tasks.tagging import TokenClassification

__all__ = [
    "DPO",
    "CausalLM",
    "CustomTask",
    "Distill",
    "ImageClassification",
    "MaskedLM",
    "Seq2Seq",
    "Task",
    "TextClassification",
    "TokenClassification",
    "example_batch",
    "load_corpus",
]
