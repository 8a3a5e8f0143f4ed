"""One handler for each family of operators. Importing a module registers its handlers."""

from colo.planner.handlers import pointwise, products, reductions, shapes  # noqa: F401
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, by_label, handler_for, register_handler

__all__ = ["OperatorHandler", "Site", "Strategy", "by_label", "handler_for", "register_handler"]
