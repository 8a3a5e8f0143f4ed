"""Imported by the servers that tests fork from, so that each fork need not pay for a first trace and a first step."""

import gc

import torch

import colo
from colo.engine import make_plan
from tests.parity import CLUSTER
from tests.reference import adamw, make_batch, make_model

_threads = torch.get_num_threads()
# A thread pool would not survive the fork.
torch.set_num_threads(1)
make_plan(make_model("llama", num_hidden_layers=1), adamw, colo.Setup(cluster=CLUSTER), make_batch("llama"))
torch.set_num_threads(_threads)
gc.freeze()
