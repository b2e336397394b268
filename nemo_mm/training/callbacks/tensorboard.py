"""Log metrics to TensorBoard."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_mm.training.callbacks.logger import MetricsLogger


class TensorBoard(MetricsLogger):
    """The library's own writer has a thread, which would meet a full disk with a traceback."""

    def __init__(self, run: Path, resumed_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in the names' order
        self._path = run / "tensorboard" / f"events.out.tfevents.{seconds}.{nanoseconds:09d}"
        self._path.parent.mkdir(exist_ok=True)
        self._append(file_version="brain.Event:2")
        # This hides what an earlier job logged for the steps that will be trained again.
        self._append(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), **fields)
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
