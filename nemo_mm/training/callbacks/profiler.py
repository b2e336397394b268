"""Write a trace of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Collection

import torch

from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.status import writing_to
from nemo_mm.utils.files import atomic_path


class Profiler(Callback):
    def __init__(self, steps: Collection[int]) -> None:
        self._steps = steps
        self._profile: torch.profiler.profile | None = None

    def on_step_start(self, run: TrainerContext) -> None:
        if run.step in self._steps:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def on_step_end(self, run: TrainerContext) -> None:
        if profile := self._profile:
            self.close()
            trace = run.folder / "profile" / f"step_{run.step}_rank_{run.rank}.json"
            with writing_to(run.folder), atomic_path(trace) as path:
                profile.export_chrome_trace(str(path))

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile = None
