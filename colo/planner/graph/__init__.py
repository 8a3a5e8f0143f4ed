"""A captured forward pass: pure operators on values whose sizes are symbolic. It pickles, and holds no weights.

`capture` makes a graph, `handlers` and `search` decide how to split it, and `colo.parallel.lowering` runs it. Start
with `operators`, which has `Value` and `Operator`, and then read `graph`.
"""

from colo.planner.graph.graph import CaptureError as CaptureError
from colo.planner.graph.graph import Graph as Graph
from colo.planner.graph.operators import Operator as Operator
from colo.planner.graph.operators import Size as Size
from colo.planner.graph.operators import Value as Value
from colo.planner.graph.operators import substitute as substitute
from colo.planner.graph.operators import values_in as values_in
from colo.planner.graph.sizes import ROWS as ROWS
from colo.planner.graph.sizes import Sizes as Sizes
from colo.planner.graph.sizes import is_length as is_length
from colo.planner.graph.sizes import rows_in as rows_in
from colo.planner.graph.targets import as_call as as_call
from colo.planner.graph.targets import resolve as resolve
from colo.planner.graph.targets import signature as signature
from colo.planner.graph.targets import tags_of as tags_of
