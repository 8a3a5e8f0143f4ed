"""Train with the engine and with plain PyTorch, and compare. Call `assert_matches` on ranks."""

import copy

import torch

import colo
from colo.engine import make_plan
from colo.planner import Cluster
from tests.harness import run_on_ranks
from tests.reference import loss_of, make_batch, make_model, sgd, train_plainly

MATCHES = {"rtol": 1e-5, "atol": 2e-5}
# Fixed figures keep plans the same from run to run, and its fast links make splitting worthwhile at tiny sizes.
CLUSTER = Cluster(
    name="test",
    device="cpu",
    tflops_fp32=0.001,
    tflops_bf16=0.001,
    memory_gb=4,
    memory_gb_per_s=5,
    op_overhead_us=0.1,
    devices_per_host=8,
    intra_host_gb_per_s=1,
    intra_host_latency_us=1,
    inter_host_gb_per_s=1,
    inter_host_latency_us=1,
)


def close(actual, expected, what, **tolerance):
    torch.testing.assert_close(actual, expected, **(tolerance or MATCHES), msg=lambda message: f"{what}: {message}")


def start(model, batch, optimizer=sgd, **settings):
    if not type(model).__module__.startswith("transformers") and "input_ids" in batch:
        settings.setdefault("targets", "next_token")
    return colo.prepare(model, optimizer, example_batch=batch, **{"cluster": CLUSTER, "device": "cpu", **settings})


def plan_of(model, batch, predict=False, **settings):
    """Plan with no ranks."""
    return make_plan(model, sgd, colo.Setup(**{"cluster": CLUSTER, "device": "cpu", **settings}), batch, predict)


def assert_matches(model, batches, optimizer=sgd, evaluate=None, weights_within=None, **settings):
    """Losses, gradient norms, the first step's gradients and the final weights and buffers. Returns the engine."""
    plain = copy.deepcopy(model)
    history, gradients = train_plainly(plain, batches, optimizer, settings.get("clip_norm"))
    engine = start(model, batches[0], optimizer, **settings)
    for step, (batch, expected) in enumerate(zip(batches, history, strict=True)):
        result = engine.backward(batch)
        if step == 0:
            for name, gradient in engine.full_gradients():
                assert (gradient is None) == (gradients[name] is None), f"{name} has a gradient on one side only"
                if gradient is not None:
                    close(gradient, gradients[name], f"gradient of {name}")
        engine.update()
        close((result.loss.item(), result.grad_norm.item()), expected, f"loss and norm of step {step + 1}")
    close(engine.state_dict(), dict(plain.state_dict()), "final weights", **(weights_within or {}))
    if evaluate is not None:
        with torch.no_grad():
            close(engine.evaluate(evaluate).loss, loss_of(plain.eval()(**evaluate)).item(), "validation loss")
    return engine


def _named_case(name, settings, shapes, options):
    batches = [make_batch(name, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    evaluate = make_batch(name, *settings.pop("evaluate"), seed=9) if "evaluate" in settings else None
    return assert_matches(make_model(name, **options), batches, evaluate=evaluate, **settings).plan.to_dict()


def check(name, mesh, shapes=((8, 9), (7, 9), (8, 9)), options=None, **settings):
    """Run `assert_matches` on a mesh's ranks, with clipping that always fires. Returns the plan."""
    settings = {"mesh": mesh, "clip_norm": 0.2, **settings}
    return run_on_ranks(colo.Mesh.parse(mesh).size, _named_case, name, settings, shapes, options or {})[0]
