"""Two towers with a contrastive loss. Every other row of the global batch is a negative, on any number of ranks.

python train.py task=custom task.dataset._target_=examples.contrastive.pairs data.val_fraction=0.1 \
    model=custom model._target_=examples.contrastive.TwoTowers optim.lr=0.01 train.batch_size=64 mesh=2

The model is written for one device. The planner sees that the product of all rows with all rows needs the other ranks'
rows, and adds the gather and its gradient. Under parallel=ddp or zero, which run each rank's rows apart, colo warns.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def pairs(rows: int = 2048) -> TensorDataset:
    """Two noisy views of each of some hidden vectors."""
    hidden = torch.randn(rows, 8)
    return TensorDataset(*(hidden @ torch.randn(8, 24) + 0.3 * torch.randn(rows, 24) for _ in range(2)))


class TwoTowers(nn.Module):
    def __init__(self, width: int = 64, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = temperature
        self.left = nn.Sequential(nn.Linear(24, width), nn.GELU(), nn.Linear(width, 16))
        self.right = nn.Sequential(nn.Linear(24, width), nn.GELU(), nn.Linear(width, 16))

    def forward(self, left: Tensor, right: Tensor) -> dict[str, Tensor]:
        scores = F.normalize(self.left(left), dim=1) @ F.normalize(self.right(right), dim=1).T / self.temperature
        matches = torch.arange(scores.shape[0], device=scores.device)
        loss = (F.cross_entropy(scores, matches) + F.cross_entropy(scores.T, matches)) / 2
        return {"loss": loss, "accuracy": (scores.argmax(1) == matches).float().mean()}
