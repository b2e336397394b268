"""The trainer's implementation of `objectives.base.StepContext`, which serves an objective."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.pipeline import run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.models.flops import batch_limits
from nemo_mm.training.setup import TrainSetup

T = TypeVar("T")


class ObjectiveContext:
    def __init__(self, setup: TrainSetup, runtime: Runtime, chunks: Sequence[Any]) -> None:
        self._setup, self._runtime, self._chunks = setup, runtime, chunks
        self.device = runtime.machine.device
        self.record_formats = set(setup.data.corpus.counts("formats"))

    @property
    def samples_per_micro_batch(self) -> float:
        setup, model = self._setup, self._setup.config.model
        limits = batch_limits(model, setup.dims, setup.flops)
        fitting = limits.samples or limits.tokens / setup.data.corpus.lengths.mean()
        return min(fitting, model.global_batch_size / limits.ranks)

    def forward(
        self, batches: Sequence[DeviceBatch], read: Callable[[HeadOutput, DeviceBatch], T]
    ) -> list[T]:
        return run_forward(self._chunks, batches, read)

    def dp_all_reduce(self, values: Tensor) -> Tensor:
        return self._runtime.dp_all_reduce(values)
