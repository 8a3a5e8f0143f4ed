"""Users' files, read into a memory-mapped cache and served as batches."""

from colo.data.corpus import Corpus
from colo.data.settings import Data

__all__ = ["Corpus", "Data"]
