import pytest
import torch

from colo.pipeline.micro_batches import split_batch
from colo.pipeline.objective import Objective


@pytest.mark.parametrize(("targets", "counts"), [("labels", [2, 4]), ("next_token", [1, 3])])
def test_targets_are_counted_along_the_declared_batch_dimension(targets, counts):
    time_major = torch.tensor([[1, 2, -100, -100], [1, 2, 3, 4]]).T
    objective = Objective(torch.nn.Identity(), targets, dims={"labels": 1})
    found = objective.counted({"labels": time_major}).counts
    assert found.tolist() == counts
    split = split_batch(found, data_ranks=1, rank=0, micro_batches=2, exact_count=True)
    assert [micro_batch.share for micro_batch in split.mine] == [count / sum(counts) for count in counts]
