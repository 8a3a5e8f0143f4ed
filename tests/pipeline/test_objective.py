import pytest
import torch

from colo.pipeline.objective import Objective


@pytest.mark.parametrize(("targets", "counts"), [("labels", [2, 4]), ("next_token", [1, 3])])
def test_targets_are_counted_along_the_declared_batch_dimension(targets, counts):
    time_major = torch.tensor([[1, 2, -100, -100], [1, 2, 3, 4]]).T
    objective = Objective(torch.nn.Identity(), targets, dims={"labels": 1})
    (dealt,), total = objective.deal({"labels": time_major}, data_ranks=1, count=2, exact_count=True)
    assert total == sum(counts)
    assert [micro_batch.share for micro_batch in dealt] == [count / total for count in counts]
