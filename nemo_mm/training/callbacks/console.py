"""Show training progress: a bar on a terminal, and elsewhere a plain line every few seconds."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.utils.console import shorten

log = logging.getLogger(__name__)
_LINE_SECONDS = 5.0


class ConsoleDisplay(Callback):
    def __init__(self, first_step: int, steps: int, is_headline: Callable[[str], bool]) -> None:
        self._is_headline = is_headline
        self._steps, self._printed = steps, -_LINE_SECONDS
        self._durations: deque[float] = deque(maxlen=50)
        columns = (BarColumn(bar_width=16), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
        )
        self._task = self._bar.add_task("", total=steps, completed=first_step)
        self._bar.start()

    def on_log(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        step = run.step
        self._durations.append(metrics["step_seconds"])
        left = (self._steps - step) * sum(self._durations) / len(self._durations)
        reward = f"reward {metrics['reward']:z.3f}  " if "reward" in metrics else ""
        text = (
            f"step {step}/{self._steps}  loss {metrics['loss']:z.4f}  {reward}"
            f"{metrics['tokens_per_second']:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        )
        # The bar gives way to the text, and rich would cut the text inside a word.
        shown = shorten(text, self._bar.console.width - 2)
        self._bar.update(self._task, completed=step, description=shown)
        if self._bar.disable and (
            step == self._steps or time.monotonic() - self._printed >= _LINE_SECONDS
        ):
            log.info("%s", text)
            self._printed = time.monotonic()

    def on_validation(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        shown = (name for name in metrics if self._is_headline(name.removeprefix("eval_")))
        more = "".join(f"  {name.removeprefix('eval_')} {metrics[name]:z.3f}" for name in shown)
        loss = f"{metrics['val_loss']:z.4f}"
        log.info("step %d/%d  validation loss %s%s", run.step, self._steps, loss, more)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
