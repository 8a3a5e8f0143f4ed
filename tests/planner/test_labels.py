"""The worked example at the top of colo/planner/handlers/base.py, run as it stands."""

import re
import textwrap
from unittest import mock

import torch

from colo.planner import Operator, OperatorHandler, Site, by_label, register_handler
from colo.planner.graph import Sizes, Value
from colo.planner.handlers import base, handler_for
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, Mesh, Shard


def test_the_worked_example_gives_the_strategies_and_the_site_that_it_shows():
    handler_code, table, flops_code = re.findall(r"\n\n((?: {4}.*\n)+)", base.__doc__)
    names = {"torch": torch, "OperatorHandler": OperatorHandler, "by_label": by_label}
    left, right, output = (Value(shape, torch.float32, requires_grad=True) for shape in ((8, 6), (6, 4), (8, 4)))
    op = Operator("aten.mm.default", {"self": left, "mat2": right}, [output])
    with mock.patch.dict(base._registry):
        exec(textwrap.dedent(handler_code + flops_code), {**names, "register_handler": register_handler})
        handler = handler_for(op)
    assert type(handler).__name__ == "ProductOfTwoHandler"

    placements = {"Shard(0)": Shard(0), "Shard(1)": Shard(1), "PARTIAL_GRAD": PARTIAL_GRAD, "PARTIAL_SUM": PARTIAL_SUM}
    shown = {}
    for row in table.splitlines()[1:]:
        name, *cells = re.split(r" {2,}", row.strip())
        shown[name] = [placements[cell] for cell in cells]
    strategies = {strategy.name: strategy for strategy in handler.strategies(op)}
    assert {name: [*strategy.inputs, *strategy.output] for name, strategy in strategies.items()} == shown

    site = Site(op, [strategies["split rows"], strategies["split inner"]], Mesh((2, 2)), Sizes({}))
    assert site.shape(left) == (4, 3) and site.axes(left, 1) == (1,)
    assert handler.flops(site) == 2 * 8 * 6 * 4 / 4
