"""Log metrics to TensorBoard."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nemo_mm.training.callbacks.logger import MetricsLogger


class TensorBoard(MetricsLogger):
    def __init__(self, run: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(run / "tensorboard"), purge_step=resumed_step + 1, flush_secs=20
        )

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._writer.close()
