"""A small diffusion model, which learns to draw rings in 12 x 12 pictures.

python train.py task=custom task.dataset._target_=examples.diffusion.NoisyRings data.val_fraction=0.05 \
    model=custom model._target_=examples.diffusion.Denoiser optim.lr=0.003 \
    callbacks.draw._target_=examples.diffusion.Draw
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 12


class NoisyRings(torch.utils.data.Dataset):
    """colo seeds each row by its place in the run. So noise that is drawn here is the same on any mesh."""

    def __init__(self, rows: int = 1024) -> None:
        self.radii = 2 + 3 * torch.rand(rows)

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        axis = torch.arange(SIDE) - (SIDE - 1) / 2
        distance = torch.hypot(axis[:, None], axis[None, :])
        clean = 2 * torch.exp(-((distance - self.radii[index]) ** 2))[None] - 1
        time, noise = torch.rand(1, 1, 1), torch.randn_like(clean)
        return {"noisy": (1 - time) * clean + time * noise, "time": time, "velocity": noise - clean}


class Denoiser(nn.Module):
    """Predicts the way from a picture to its noise, as in rectified flow."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.zeros(width, SIDE, SIDE))
        self.first, self.last = nn.Conv2d(2, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(3))

    def forward(self, noisy: Tensor, time: Tensor, velocity: Tensor | None = None) -> dict[str, Tensor]:
        x = self.first(torch.cat([noisy, time.expand_as(noisy)], 1)) + self.places
        for block in self.blocks:
            x = x + block(F.silu(x))
        predicted = self.last(F.silu(x))
        return {"velocity": predicted} if velocity is None else {"loss": F.mse_loss(predicted, velocity)}


class Draw:
    """A callback that draws one picture with the sharded model, when the run ends."""

    def on_end(self, run) -> None:
        x = torch.randn(1, 1, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
        for time in torch.linspace(1, 0.05, 20):
            x = x - 0.05 * run.predict({"noisy": x, "time": time.reshape(1, 1, 1, 1)})["velocity"].cpu()
        if run.rank == 0:
            print("\n".join("".join("##" if value > 0 else ". " for value in line) for line in x[0, 0]))
