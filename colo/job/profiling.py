"""`train.profile`: a PyTorch trace of a few steady steps, for Perfetto or chrome://tracing."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile, record_function

from colo.job.run import Run

logger = logging.getLogger(__name__)

_SKIPPED_STEPS = 3  # the first steps capture, compile and learn the order of prefetching


class StepProfiler:
    """Traces on rank 0 and, under a pipeline, on the first rank of each stage. Other ranks do what those do."""

    def __init__(self, run: Run) -> None:
        self._run = run
        wanted = run.job.train.profile
        first = run.engine.steps + 1
        # A short run gets its last steps traced.
        last = min(first + _SKIPPED_STEPS + wanted - 1, run.last_step)
        self.steps = range(max(last - wanted + 1, first), last + 1)
        self._traces_here = run.peers.rank % run.engine.plan.stage_mesh.size == 0
        self._profiler: profile | None = None

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        """Put this around each step."""
        if step not in self.steps or not self._traces_here:
            yield
            return
        if self._profiler is None:
            activities = [ProfilerActivity.CPU]
            if self._run.engine.device.type == "cuda":
                activities.append(ProfilerActivity.CUDA)
            self._profiler = profile(activities=activities, record_shapes=True)
            self._profiler.start()
        with record_function(f"step {step}"):
            yield

    def ends_with(self, step: int) -> bool:
        return step in self.steps and step == self.steps[-1]

    def write(self) -> None:
        """Ends the trace, if one is under way, and writes it."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        path = self._run.job.run_dir / "profile" / f"rank{self._run.peers.rank}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
        logger.info("Trace of steps %d to %d: %s", self.steps[0], self._run.engine.steps, path)
