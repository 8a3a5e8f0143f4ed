"""How a tensor is spread over a mesh, and how it gets from one layout to another.

Start with `spec`, which defines placements and layouts. `moves` finds the collectives between two layouts, and
`conversion` prices and runs them. `ColoParameter` is a weight that knows its layout, and `hooks` raises events around
the operators that use one. The other modules are small tools for the layers above.
"""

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
