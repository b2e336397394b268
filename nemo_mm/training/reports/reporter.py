"""Hands each step's metrics to the console, the metrics file and the trackers. Rank 0 only."""

from contextlib import suppress
from typing import Protocol

from nemo_mm.errors import JobError
from nemo_mm.training.job import Job
from nemo_mm.training.reports.console import ConsoleDisplay
from nemo_mm.training.reports.metrics_file import MetricsFile, read_metrics
from nemo_mm.training.reports.plot import plot_losses
from nemo_mm.training.reports.trackers import TensorBoard, Wandb


class _Sink(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class Reporter:
    def __init__(self, job: Job, resumed_step: int, is_leader: bool) -> None:
        manager = job.config.exp_manager
        self._run, self._steps = manager.run_folder, job.schedule.steps
        self._every = job.config.trainer.log_every_n_steps
        self._sinks: list[_Sink] = []
        self._display = None
        if not is_leader:
            return
        self._sinks.append(MetricsFile(self._run / "metrics.jsonl", resumed_step))
        if manager.create_wandb_logger:
            self._sinks.append(Wandb(job.config))
        if manager.create_tensorboard_logger:
            self._sinks.append(TensorBoard(self._run, resumed_step))
        self._display = ConsoleDisplay(resumed_step, self._steps)

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step in (1, self._steps)

    def step(self, step: int, metrics: dict[str, float], always: bool = False) -> None:
        if self._display:
            self._display.step(step, metrics)
        if always or self.is_due(step):
            self._log(step, metrics)

    def validation(self, step: int, metrics: dict[str, float]) -> None:
        self._log(step, metrics)
        if self._display:
            self._display.validation(step, metrics)
            self._plot()

    def close(self) -> None:
        if self._display:
            self._display.close()
            self._plot()
        for sink in self._sinks:
            with suppress(OSError):  # the reason for ending has been given
                sink.close()

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        try:
            for sink in self._sinks:
                sink.log(step, metrics)
        except OSError as error:
            raise JobError(
                f"Cannot write to {self._run}: {error.strerror}. Earlier checkpoints are "
                "untouched: make room and start the job again."
            ) from error

    def _plot(self) -> None:
        with suppress(OSError):  # a picture is no reason to end a run
            plot_losses(read_metrics(self._run / "metrics.jsonl"), self._run / "loss.png")
