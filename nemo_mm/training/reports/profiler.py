"""A trace of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_mm.files import atomic_path
from nemo_mm.training.job import Job


@contextmanager
def profiling(job: Job, step: int) -> Iterator[None]:
    manager = job.config.exp_manager
    if step not in (manager.profile_steps or ()):
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    with atomic_path(
        manager.run_folder / "profile" / f"step_{step}_rank_{job.ranks.rank}.json"
    ) as path:
        profile.export_chrome_trace(str(path))
