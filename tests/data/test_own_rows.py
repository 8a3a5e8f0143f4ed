"""A rank builds only the rows that it computes on, and they are those of the whole batch."""

from unittest import mock

import pytest
import torch

from colo.data.cache import RowStore
from colo.job import get_ready
from colo.job.trainer import train
from colo.parallel import DDP, TensorParallel
from colo.pipeline import OneFOneB
from tests.job import jobs


def test_any_run_of_rows_is_padded_as_in_the_whole_batch(tmp_path):
    corpus = get_ready(jobs.make_job(tmp_path, jobs.make_data(tmp_path, shuffle=True)), with_plan=False).corpus
    selection = corpus.select_train(115, 9)
    whole = selection.batch()
    for rows in (range(0), range(1), range(2, 5), range(8, 9)):
        expected = {name: values[rows.start : rows.stop] for name, values in whole.items()}
        torch.testing.assert_close(selection.batch(rows), expected, rtol=0, atol=0)


def _most_rows_read(ready):
    engine_start = type(ready).start_engine
    with mock.patch.object(RowStore, "row", autospec=True, side_effect=RowStore.row) as row:

        def start_engine(*args):
            engine = engine_start(*args)
            row.reset_mock()
            return engine

        with mock.patch.object(type(ready), "start_engine", start_engine):
            train(ready)
    return row.call_count


@pytest.mark.parametrize(
    ("layout", "share"),
    [
        ({"mesh": 4, "parallel": DDP()}, 1 / 4),
        ({"mesh": "2x2", "parallel": TensorParallel()}, 1 / 4),
        ({"mesh": "2x2", "pipeline": OneFOneB(), "micro_batches": 2}, 1 / 2),
    ],
    ids=["ddp", "tp", "pipeline"],
)
def test_a_rank_reads_its_share_of_the_rows_and_counts_all_the_tokens(tmp_path, layout, share):
    job = jobs.make_job(tmp_path, jobs.make_data(tmp_path), batch_size=60, steps=2, **layout)
    # Each run of rows comes with the batch's longest.
    assert 120 * share <= jobs.run(job, _most_rows_read) <= 120 * share + 4
    assert jobs.metrics(tmp_path, "tokens")[-1] == sum(map(len, jobs.make_rows(120)))
