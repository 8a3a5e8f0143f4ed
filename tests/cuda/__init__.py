"""The tests that need a real GPU. One is enough for all of them. `tests/gpu` has those that pretend to have one."""

import pytest
import torch

needs_a_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
