"""`prepare` spreads a model over the ranks, and the `Engine` that it returns steps and evaluates.

Start with `preparing`, which shows the order of all transforms, and then read `engine` and `passes`, which
make a step. `planning`, `tracing` and `programs` lead from the model to the graphs that run. `rehearsal` is the
start-up check, and `state` and `optimizer_state` show checkpoints what the engine holds. `prediction` and `generation`
run the sharded model for its outputs.
"""

from colo.engine.engine import Engine
from colo.engine.planning import make_plan
from colo.engine.preparing import prepare
from colo.engine.results import EvalResult, StepResult
from colo.engine.setup import Setup

__all__ = ["Engine", "EvalResult", "Setup", "StepResult", "make_plan", "prepare"]
