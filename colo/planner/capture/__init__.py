"""From a model to a `Graph` of pure operators.

Start with `export`, which traces the model. `importer` and `canonical` build the graph, and `rewrites` improves it.
"""

from colo.planner.capture.export import capture as capture
