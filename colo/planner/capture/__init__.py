"""From a model to a `Graph` of pure operators. Start with `export`, and follow the order of the work:

1. `export` traces the model with torch.export, while `purity` watches for what a trace would lose, and `repeats`
   spares it the blocks that only repeat another.
2. `importer` walks the traced calls. `mutation` removes those that write in place, and `canonical` gives each of the
   rest one spelling.
3. `rewrites` tidies the graph, and fuses operators.
"""

from colo.planner.capture.export import capture as capture
