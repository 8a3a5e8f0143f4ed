"""The global batches of a run, of which each rank builds only the rows that it will read."""

from __future__ import annotations

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from colo.data.corpus import Selection
from colo.data.dataset import DatasetCorpus
from colo.data.dataset_rows import DatasetRows, load_batches
from colo.data.own_rows import OwnRows
from colo.job.run import Run

OwnBatch = OwnRows | DatasetRows


def training_batches(run: Run) -> Generator[OwnBatch, None, None]:
    """Those that are left to train on."""
    size = run.job.train.batch_size
    count = run.last_step - run.engine.steps
    start = run.consumed.rows
    end = start + count * size if run.end_position is None else run.end_position

    def select(index: int) -> Selection:
        position = start + index * size
        return run.corpus.select_train(position, min(size, end - position))

    return own_batches(run, select, count, training=True)


def own_batches(
    run: Run, select: Callable[[int], Selection], count: int, training: bool
) -> Generator[OwnBatch, None, None]:
    """Collective. The batches `select(0)` to `select(count - 1)`, with their targets counted."""
    device = run.engine.device
    count_targets = run.job.task.count_targets

    def wanted(index: int) -> tuple[Selection, list[range]]:
        selection = select(index)
        return selection, run.engine.internals.passes.own_rows(len(selection.places), training)

    if isinstance(run.corpus, DatasetCorpus):
        for rows in load_batches(run.corpus, wanted, count, device):
            yield rows.count(count_targets)
        return

    def build(index: int) -> OwnRows:
        return OwnRows(*wanted(index), device)

    # The next training batch is built while this one trains.
    with ThreadPoolExecutor(1, thread_name_prefix="colo-batches") as thread:
        coming = None
        for index in range(count):
            batch = coming.result() if coming else build(index)
            if training and index + 1 < count:
                coming = thread.submit(build, index + 1)
            yield batch.count(count_targets)
