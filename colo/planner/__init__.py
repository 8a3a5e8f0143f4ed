"""Capture a model, list the ways to split each operator, price them, and solve for the best plan that fits.

`capture` turns a model into a `graph`, `handlers` say how each operator can be split, `cost` prices those ways, and
`search` chooses among them. The result is a `Plan`, which `explain` prints and `plan_file` saves. The planner starts no
ranks. Start reading at `search.solver`, and at `search.ilp` for the optimisation problem.
"""

from colo.planner.cost.cluster import Cluster, LocalCluster
from colo.planner.cost.pricing import Pricing
from colo.planner.graph import Operator
from colo.planner.handlers import OperatorHandler, Site, Strategy, by_label, register_handler
from colo.planner.plan import Plan

__all__ = [
    "Cluster",
    "LocalCluster",
    "Operator",
    "OperatorHandler",
    "Plan",
    "Pricing",
    "Site",
    "Strategy",
    "by_label",
    "register_handler",
]
