"""Imported by the servers that tests fork from, so that each fork need not pay for a first trace and a first step."""

import torch

import colo
from colo.engine import make_plan
from colo.launch.forking import freeze_until_exit
from tests.parity import CLUSTER
from tests.reference import adamw, make_batch, make_model

# Where there is a GPU, even a backward pass on the CPU starts CUDA, which would not survive the fork.
if not torch.cuda.device_count():
    _threads = torch.get_num_threads()
    # Nor would a thread pool.
    torch.set_num_threads(1)
    make_plan(make_model("llama", num_hidden_layers=1), adamw, colo.Setup(cluster=CLUSTER), make_batch("llama"))
    torch.set_num_threads(_threads)
freeze_until_exit()
