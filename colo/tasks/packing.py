"""`data.pack`: several rows in one sequence."""

from colo.data.corpus import Corpus
from colo.data.settings import Data
from colo.errors import ColoError
from colo.tasks.base import ModelLimits


def pack_corpus(corpus: Corpus, data: Data, limits: ModelLimits) -> Corpus:
    raise ColoError("data.pack is not available yet.")
