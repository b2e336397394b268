"""The base class of the callbacks that record metrics."""

from collections.abc import Mapping

from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.status import writing_to


class MetricsLogger(Callback):
    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def on_log(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        with writing_to(run.folder):
            self.write(run.step, metrics)

    on_validation = on_log
