"""The test that a model keeps packed rows apart."""

from colo.data import Corpus
from colo.engine import Engine
from colo.errors import ColoError


def refuse_leaks(engine: Engine, corpus: Corpus, batch_size: int) -> None:
    raise ColoError("data.pack is not available yet.")
