"""From a row of published measurements to what `parallel=manual` predicts for that run."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from benchmarks.workloads import Workload
from colo import ColoError, Setup
from colo.engine.graphs import Graphs
from colo.engine.plan_builder import PlanBuilder
from colo.engine.plan_requests import PlanInputs
from colo.engine.trained_weights import settle_weights
from colo.parallel import Manual
from colo.pipeline import Interleaved, OneFOneB
from colo.planner import Cluster
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.reparam import LoRA

Row = dict[str, str]
GIB = 2**30
_UNLIMITED_GB = 1e6

# For each GPU of the sources, a profile and what differs from it.
_GPUS: dict[str, tuple[str, dict[str, float]]] = {
    "H100-80GB": ("h100", {}),
    "H100-96GB-HBM2e": ("h100", {"memory_gb": 95, "memory_gb_per_s": 2400}),
    "H200": ("h200", {}),
    "B200": ("b200", {}),
    "A100-80GB": ("a100", {}),
    "A100-40GB": ("a100-40", {}),
}


class Prediction(NamedTuple):
    tokens_per_s_per_gpu: float
    memory_bytes: float
    budget_bytes: float
    recomputed: str


def predict_published(row: Row, changes: dict[str, float]) -> Prediction | None:
    """None if it does not fit. Where the run recomputed nothing, or its source is silent, the planner chooses."""
    number = {key: int(row[key] or 1) for key in ("dp_replicate", "dp_shard", "tp", "pp", "cp", "ep", "micro_batch")}
    data_ranks = number["dp_replicate"] * number["dp_shard"]
    axes = [
        (data_ranks // number["ep"], "shard" if number["dp_shard"] > 1 else "zero1"),
        (number["ep"], "expert"),
        (number["cp"], "context"),
        (number["tp"], "tensor"),
    ]
    recompute = {"full": True, "selective": "selective"}.get(row["recompute"], False)
    settings: dict[str, Any] = {"recompute": recompute, "compile": row["compiled"] == "yes"}
    if number["pp"] > 1:
        settings["pipeline"] = Interleaved() if "nterleaved" in row["note"] else OneFOneB()
    micro_batches = max(int(row["global_batch"]) // data_ranks // number["micro_batch"], 1)
    cluster = _cluster(row["gpu"], changes)
    return _predict(row, _config_of(row), axes, number["pp"], micro_batches, cluster, None, settings)


def predict_ultrascale(row: Row, changes: dict[str, float]) -> Prediction | None:
    """With no limit on memory, so that it has a figure. None for a layout that colo refuses."""
    axes = [(int(row["dp"]), "zero1" if row["zero_stage"] == "1" else "replicate"), (int(row["tp"]), "tensor")]
    stages, micro_batches = int(row["pp"]), int(row["accumulation_steps"])
    settings: dict[str, Any] = {"recompute": "never"}
    if stages > 1:  # with fewer micro-batches than stages, 1F1B has nothing to take turns with
        settings["pipeline"] = "1f1b" if micro_batches >= stages else "gpipe"
    config = _llama(row) | {"tie_word_embeddings": row["tied_embeddings"] == "1"}
    return _predict(row, config, axes, stages, micro_batches, _cluster("H100-80GB", changes), _UNLIMITED_GB, settings)


def _predict(
    row: Row,
    config: dict[str, Any],
    axes: list[tuple[int, str]],
    stages: int,
    micro_batches: int,
    cluster: Cluster,
    memory_gb: float | None,
    settings: dict[str, Any],
) -> Prediction | None:
    rows, length = int(row["global_batch"]), int(row["seq_len"])
    model, inputs, graphs = _captured(json.dumps(config), rows, length, lora=row.get("lora") == "yes")
    axes = [axis for axis in axes if axis[0] > 1] or axes[:1]
    shape = [stages] * (stages > 1) + [size for size, _ in axes]
    try:
        inputs = dataclasses.replace(inputs, cluster=cluster).with_setup(
            mesh="x".join(map(str, shape)),
            parallel=Manual(axes=[role for _, role in axes], memory_gb=memory_gb),
            micro_batches=micro_batches,
            **settings,
        )
        plan = PlanBuilder(model, inputs, graphs).build(predict=False)
    except ColoError:
        return None
    assert plan.estimate
    speed = rows * length / plan.estimate.step_s / plan.mesh.size
    recomputed = f"{len(plan.recomputed)}{', but for attention' * plan.keeps_attention}"
    return Prediction(speed, plan.estimate.memory_bytes, cluster.usable_bytes(plan.mesh.size), recomputed)


@functools.lru_cache(2)
def _captured(config: str, rows: int, length: int, lora: bool) -> tuple[Any, PlanInputs, Graphs]:
    """As `make_plan` begins. Thousands of layouts then share the model's graph."""
    values = json.loads(config)
    with torch.device("meta"):  # its buffers too, since nothing runs
        model = Workload("", values, rows, length).empty_model()
    setup = Setup(precision="bf16", targets="next_token", reparam=LoRA("*_proj", rank=16) if lora else None)  # type: ignore[arg-type]
    ids = torch.zeros((), dtype=torch.long).expand(rows, length)
    inputs = PlanInputs(
        setup=setup,
        inventory=settle_weights(model, setup, trains=True),
        batch={"input_ids": ids, "labels": ids},
        cluster=_cluster("H100-80GB", {}),
        optimizer_tensors=2,
        optimizer=OptimizerNeeds(),
        whole_weights=False,
        identity=f"calibration {config}",
        blocks=model.config.num_hidden_layers,
    )
    return model, inputs, Graphs(model, inputs)


def _cluster(gpu: str, changes: dict[str, float]) -> Cluster:
    name, differences = _GPUS[gpu]
    figures = yaml.safe_load((Path(__file__).parents[1] / "conf" / "cluster" / f"{name}.yaml").read_text())
    del figures["_target_"]
    return Cluster(**figures | differences | changes)


def _llama(row: Row) -> dict[str, Any]:
    names = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads"}
    names |= {"kv_heads": "num_key_value_heads", "intermediate": "intermediate_size", "vocab": "vocab_size"}
    sizes = {key: int(row[column]) for column, key in names.items() if row[column]}
    return {"model_type": "llama", "max_position_embeddings": int(row["seq_len"]), **sizes}


def _config_of(row: Row) -> dict[str, Any]:
    """The family in transformers that is built as the source's model is."""
    config = _llama(row)
    family = row["model"].split("-")[0]
    if family == "MPT":  # an MLP of two matrices, learned positions and a tied head
        inner = config.pop("intermediate_size")
        return config | {"model_type": "gpt2", "n_inner": inner, "activation_function": "gelu"}
    if not row["experts"]:
        return config
    experts, width = int(row["experts"]), int(row["expert_intermediate"])
    config["num_experts_per_tok"] = int(row["experts_per_token"])
    if family == "GPT":
        return config | {"model_type": "gpt_oss", "num_local_experts": experts, "intermediate_size": width}
    if family == "DeepSeek":
        return config | {"model_type": "deepseek_v3", "n_routed_experts": experts, "moe_intermediate_size": width}
    return config | {"model_type": "qwen3_moe", "num_experts": experts, "moe_intermediate_size": width, "head_dim": 128}
