"""Users' files, read into a memory-mapped cache and served as batches. What the rows mean is up to `colo.tasks`.

Start with `sources.py`, which turns `data.path` into files and hands each to a reader (`text.py`, `tables.py`,
`json_files.py` or `arrow.py`). Every reader yields the `Row` of `rows.py`. A task encodes those rows into `cache.py`,
and `corpus.py` makes batches from there. `shards.py` stands in for the cache where the files hold ids already,
`stream.py` encodes rows only as training reaches them, and `mixture.py` draws on several corpora.
"""

from colo.data.corpus import Corpus
from colo.data.settings import Data

__all__ = ["Corpus", "Data"]
