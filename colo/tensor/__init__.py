"""Meshes, layouts, conversions between layouts, and the parameter that carries one."""

from colo.comm.mesh import Mesh
from colo.tensor.conversion import Conversion, Link
from colo.tensor.hooks import Operation, OpHook, TracingHook, use_hooks
from colo.tensor.parameter import ColoParameter
from colo.tensor.rebuild import rebuildable
from colo.tensor.shard import LocalShard
from colo.tensor.spec import PARTIAL_GRAD, PARTIAL_SUM, REPLICATED, Shard, ShardingSpec

__all__ = [
    "PARTIAL_GRAD",
    "PARTIAL_SUM",
    "REPLICATED",
    "ColoParameter",
    "Conversion",
    "Link",
    "LocalShard",
    "Mesh",
    "OpHook",
    "Operation",
    "Shard",
    "ShardingSpec",
    "TracingHook",
    "rebuildable",
    "use_hooks",
]
