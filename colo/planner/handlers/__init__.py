"""One handler for each family of operators. It tells the planner how they can be split, and what that costs.

Start with `base`, which shows how to write one. The other modules register colo's own as they are imported.
"""

from colo.planner.handlers import (  # noqa: F401
    attention,
    experts,
    indexing,
    norms,
    pointwise,
    products,
    reductions,
    shapes,
    vocabulary,
)
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, handler_for, register_handler
from colo.planner.handlers.labels import by_label

__all__ = ["OperatorHandler", "Site", "Strategy", "by_label", "handler_for", "register_handler"]
