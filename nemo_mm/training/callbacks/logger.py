"""The base class of the callbacks that record metrics."""

from collections.abc import Mapping

from nemo_mm.errors import JobError
from nemo_mm.training.callback import Callback, TrainerContext


class MetricsLogger(Callback):
    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def on_log(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        try:
            self.write(run.step, metrics)
        except OSError as error:
            raise JobError(
                f"Cannot write to {run.folder}: {error.strerror}. Earlier checkpoints are "
                "untouched: make room and start the job again."
            ) from error

    on_validation = on_log
