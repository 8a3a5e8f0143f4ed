"""Regression on a CSV file whose last column is the target. houses.csv has made-up figures.

python train.py task=custom task.dataset._target_=examples.regression.table task.dataset.path=examples/houses.csv \
    data.val_fraction=0.2 model=custom model._target_=examples.regression.Regressor optim.lr=0.01
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def table(path: str) -> TensorDataset:
    values = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1), dtype=torch.float32)
    features = values[:, :-1]
    return TensorDataset((features - features.mean(0)) / features.std(0), values[:, -1])


class Regressor(nn.Module):
    def __init__(self, features: int = 3, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        error = self.layers(x)[:, 0] - y
        return {"loss": error.square().mean(), "mae": error.abs().mean()}
