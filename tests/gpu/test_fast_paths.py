"""What the engine asks of a GPU: which kernels, in which precision, and how much as the mesh grows."""

import pytest
import torch
import transformers as hf
from torch import nn

import colo
from benchmarks.dry_run.step import measure
from colo.optim import SGD, AdamW
from colo.planner import Cluster
from tests.benchmarks.test_dry_run import apart
from tests.gpu.stand_in import run_on_gpus
from tests.parity import CLUSTER, assert_matches, start
from tests.reference import make_batch, make_model

GPUS = Cluster(
    name="gpus",
    tflops_fp32=60,
    tflops_bf16=900,
    memory_gb=80,
    memory_gb_per_s=3000,
    op_overhead_us=5,
    devices_per_host=8,
    intra_host_gb_per_s=400,
    intra_host_latency_us=3,
    inter_host_gb_per_s=50,
    inter_host_latency_us=1,
    overlap=0.7,
)


def _kernels(name, padded, settings):
    setup = colo.Setup(cluster=CLUSTER, device="cuda", **settings)
    run = measure(lambda: make_model(name), AdamW(), setup, make_batch(name, 2, 18, padded=padded), predict=False)
    return {kernel for _, kernel in run.counts.launches}, dict(run.counts.waits)


@pytest.mark.parametrize(
    ("name", "padded", "settings"),
    [
        ("llama", False, {"parallel": "ddp"}),
        ("llama", True, {"parallel": "auto", "precision": "bf16"}),
        ("t5", True, {"parallel": "ddp", "precision": "bf16"}),
    ],
    ids=["fp32 grouped heads", "masked grouped heads", "a position bias"],
)
def test_attention_gets_a_fused_kernel_and_a_models_look_at_its_mask_is_no_wait(name, padded, settings):
    kernels, waits = apart(_kernels, name, padded, settings)
    assert any("attention_backward" in kernel for kernel in kernels) and "bmm" not in kernels
    assert not waits


def _llama():
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(vocab_size=32768, num_hidden_layers=2, **sizes, use_cache=False)
    with torch.device("meta"):
        return hf.LlamaForCausalLM(config)


def _on_two_meshes(parallel):
    runs = []
    for ranks in (8, 512):
        ids = torch.zeros(ranks, 4096, dtype=torch.long)
        setup = colo.Setup(mesh=ranks, parallel=parallel, precision="bf16", cluster=GPUS, device="cuda", clip_norm=1.0)
        runs.append(
            measure(_llama, AdamW(), setup, {"input_ids": ids, "labels": ids}, timed_steps=2, predict=ranks == 8)
        )
    return [(run.counts, run.predicted_bytes) for run in runs]


def test_a_ranks_work_does_not_grow_with_the_mesh_and_its_memory_is_as_predicted():
    (few, predicted), (many, _) = apart(_on_two_meshes, "zero")
    assert not few.waits and not many.waits
    assert many.launches.total() <= few.launches.total() and many.copied_bytes <= few.copied_bytes * 1.01
    assert many.transferred_bytes == few.transferred_bytes
    assert many.collectives.total() == few.collectives.total()
    # One vote, in which each doubling of the ranks is a send and a receive.
    assert (few.host_messages.total(), many.host_messages.total()) == (6, 18)
    assert few.peak_bytes <= predicted <= 1.03 * few.peak_bytes


class Asking(nn.Linear):
    """Branches on its mask, and notes whether cuDNN may round."""

    def forward(self, x, mask):
        if x.is_cuda:
            self.rounds.append(torch.backends.cudnn.allow_tf32)
        lengths = mask.to(x.device).bool().sum(1)
        longest = int(lengths.max())
        if self.edits:
            lengths.view(-1).sub_(1)
        factor = 3.0 if (lengths > 1).all() else 5.0
        return (super().forward(x) * torch.arange(longest, device=x.device).sum().item()).square().mean() * factor


def _asking(edits):
    torch.manual_seed(0)
    model = Asking(4, 4)
    model.edits, model.rounds = edits, []
    batches = [{"x": torch.randn(2, 4), "mask": torch.tensor([[1, 1, 1], [1, last, 0]])} for last in (1, 0)]
    # A change in place outdates what the host knows, so that answer has to come from the GPU.
    assert_matches(model, batches[: 1 if edits else 2], SGD(lr=0.001), parallel="ddp", device="cuda")
    return model.rounds, torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("edits", [False, True])
def test_the_host_answers_for_a_mask_until_it_is_changed_and_cudnn_does_not_round(edits):
    ((during, after),) = run_on_gpus(1, _asking, edits)
    assert during and not any(during) and after


def _compiled_form():
    batches = [make_batch("llama", 4, length, padded=True) for length in (9, 9)]
    assert_matches(make_model("llama"), batches, SGD(), mesh="2", parallel="tp", compile=True, device="cuda")


def test_the_operators_of_a_compiled_block_run_on_the_device():
    run_on_gpus(2, _compiled_form)


class NotingCudnn(nn.Linear):
    def forward(self, x):
        if x.is_cuda:
            self.notes.append(torch.backends.cuda.cudnn_sdp_enabled())
        return super().forward(x).square().mean()


def _cudnn_at_lengths(lengths):
    model = NotingCudnn(2, 2)
    model.notes = []
    engine = start(model, {"x": torch.ones(2, lengths[0], 2)}, SGD(), parallel="ddp", device="cuda")
    model.notes = notes = []
    for length in lengths:
        engine.step({"x": torch.ones(2, length, 2)})
    engine.predict({"x": torch.ones(2, lengths[-1], 2)})
    return notes, torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnns_attention_which_plans_for_each_shape_is_kept_for_shapes_that_repeat():
    assert run_on_gpus(1, _cudnn_at_lengths, [3, 3, 4, 5, 5]) == [([True, True, False, False, True, False], True)]
