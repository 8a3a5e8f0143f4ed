"""The dry run's counts, against work that can be counted by hand. It changes its process, so each runs in a pool."""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import colo
from benchmarks.dry_run import command
from benchmarks.dry_run.counter import CountingGpu
from benchmarks.dry_run.step import measure
from benchmarks.pretend_cuda import plug_in
from colo import compat
from colo.optim import AdamW
from tests.harness import run_on_ranks
from tests.parity import CLUSTER

GIB = 2**30


def _without_a_world(function, args):
    if dist.is_initialized():
        dist.destroy_process_group()
    return function(*args)


def apart(function, *args):
    return run_on_ranks(1, _without_a_world, function, args, pool="dry run")[0]


def _counted(work):
    device = CountingGpu()
    plug_in(device)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=512)
    work()
    return device.counts, sorted(lifetime.nbytes for lifetime in device.alive_at_peak())


def _by_kind(counter):
    kinds = {}
    for (_, kind), count in counter.items():
        kinds[kind] = kinds.get(kind, 0) + count
    return kinds


def _a_little_of_everything():
    x = torch.empty(2**14, 2**14, device="cuda")  # 1 GiB
    y = x.t() @ x.view(-1).view_as(x)
    narrow = y.bfloat16()
    del x, y
    ids = torch.arange(4).to("cuda", non_blocking=True)
    assert (ids + 1).sum().item() == 10 and narrow.sum().item() == 0


def test_kernels_copies_waits_and_the_peak_are_counted_and_views_are_not():
    counts, alive = apart(_counted, _a_little_of_everything)
    assert _by_kind(counts.launches) == {"mm": 1, "copy_": 2, "add": 1, "sum": 2}
    assert (counts.copies, counts.copied_bytes, counts.transfers, counts.transferred_bytes) == (1, GIB // 2, 1, 32)
    assert counts.waits.total() == 2
    assert counts.peak_bytes == 2.5 * GIB and alive == [GIB // 2, GIB, GIB]
    assert counts.peak_site.startswith("benchmarks/test_dry_run.py:")


def _lists():
    torch._foreach_mul_([torch.empty(8, device="cuda") for _ in range(200)], 2.0)
    torch._foreach_neg_([torch.empty(8, 8, device="cuda")[:, :4] for _ in range(3)])


def test_a_list_operator_is_fused_only_where_cuda_fuses_it():
    assert _by_kind(apart(_counted, _lists)[0].launches) == {"_foreach_mul_": 2, "neg_": 3}


def _gathers():
    whole = torch.empty(GIB // 4, device="cuda")
    work = compat.all_gather_single(whole, torch.empty(GIB // 4 // 512, device="cuda"), async_op=True)
    del whole
    assert torch.cuda.memory_allocated() == GIB + GIB // 512
    work.wait()
    assert torch.cuda.memory_allocated() == 0
    sent, received = torch.tensor([3, 4]), torch.tensor([0, 0])
    for work in (dist.irecv(received, 7), dist.isend(sent, 7)):
        work.wait()
    assert received.tolist() == [3, 4]


def test_a_collective_holds_its_tensors_until_its_wait_and_host_messages_count_apart():
    counts, _ = apart(_counted, _gathers)
    assert _by_kind(counts.collectives) == {"all_gather": 1} and counts.collective_bytes == GIB
    assert _by_kind(counts.host_messages) == {"send": 1, "recv": 1} and not counts.launches


def _attends(dtype):
    q, k = (torch.empty(1, heads, 8192, 128, dtype=dtype, device="cuda", requires_grad=True) for heads in (32, 8))
    F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True).sum().backward()


def _attends_in_bf16():
    _attends(torch.bfloat16)


def _attends_in_fp32():
    _attends(torch.float32)


def test_only_the_math_kernel_of_attention_holds_the_scores():
    scores = 32 * 8192 * 8192 * 4
    assert apart(_counted, _attends_in_bf16)[0].peak_bytes < scores / 20
    assert apart(_counted, _attends_in_fp32)[0].peak_bytes > 2 * scores


class Wide(nn.Module):
    """Matrices of 256 MiB each."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(2**13, 2**13, bias=False, device="meta") for _ in range(count)))

    def forward(self, x):
        return self.layers(x).mean()


def _measure_wide(count, predict, settings):
    setup = colo.Setup(cluster=CLUSTER, device="cuda", **settings)
    batch = {"x": torch.zeros(setup.mesh.size, 2**13)}
    return measure(lambda: Wide(count), AdamW(), setup, batch, timed_steps=2, predict=predict)


def test_a_step_on_one_rank_holds_weights_gradients_and_adamw_state():
    run = apart(_measure_wide, 16, True, {"mesh": 1, "parallel": "ddp"})
    # The first layer's input needs no gradient.
    assert run.steady and _by_kind(run.counts.launches)["mm"] == 3 * 16 - 1
    assert run.counts.peak_bytes == pytest.approx(16 * GIB, rel=0.02)
    assert run.predicted_bytes == pytest.approx(16 * GIB, rel=0.1)
    assert not run.counts.waits and not run.counts.collectives and run.host_seconds > 0


def test_offload_counts_its_copies_and_waits():
    run = apart(_measure_wide, 1, False, {"mesh": 16, "parallel": "zero", "offload": "host"})
    # This rank's 16 MiB of the weight go in at least once, and as much of the gradient comes out.
    assert run.counts.transferred_bytes >= 32 * 2**20 and run.counts.waits


def _command(arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = command.main(arguments)
    return code, output.getvalue()


def test_the_command_compares_meshes_for_a_hugging_face_config(tmp_path):
    sizes = '"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4'
    (tmp_path / "config.json").write_text(f'{{"model_type": "llama", "vocab_size": 512, {sizes}}}')
    model = ["model=hf", f"model.name={tmp_path}", "data.seq_len=64", "precision=bf16", "parallel=zero"]
    shown = ["--show", "operators", "--show", "lines", "--show", "memory", "--show", "messages", "--top", "50"]
    code, output = apart(_command, [*model, "mesh=2,16", "--steps", "2", "--no-prediction", *shown])
    assert code == 0, output
    rows = {line[:30].strip(): line[30:].split() for line in output[output.rindex("\nmesh ") :].splitlines()}
    assert rows["mesh"] == ["2", "16"]
    few, many, ratio = (float(cell.strip("(x)").replace(",", "")) for cell in rows["host messages"])
    assert ratio == pytest.approx(many / few, abs=0.01)
    for name in ("_scaled_dot_product_cudnn_attention_backward", "llama/modeling_llama.py:", "reduce_scatter", "int16"):
        assert name in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mesh=2", "--rank", "2"], "Give 0 to 1"),
        (["train.compile=true"], "before compiling"),
        (["mesh=2y"], "not a mesh"),
    ],
)
def test_the_command_refuses_what_it_cannot_run(arguments, message):
    code, output = apart(_command, arguments)
    assert code == 1 and message in output
