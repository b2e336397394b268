"""Draw a run's loss curves as an image, without a plotting library."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.utils.files import atomic_path, read_metrics

log = logging.getLogger(__name__)
_SIZE, _LEFT, _TOP, _RIGHT, _BOTTOM = (1600, 900), 120, 90, 1550, 800  # drawn at twice the size
_CURVES = {"loss": ("training loss", "#2563eb"), "val_loss": ("validation loss", "#ea580c")}
_MOST_POINTS = 1000


class LossPlot(Callback):
    def __init__(self, run: Path) -> None:
        self._run = run

    def on_validation(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        self._draw()

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        path = self._run / "loss.png"
        try:
            plot_losses(read_metrics(self._run / "metrics.jsonl"), path)
        except OSError as error:  # a chart is no reason to end a run
            log.warning("Cannot write %s: %s.", path, error.strerror or error)


def plot_losses(records: Sequence[dict[str, Any]], path: Path) -> None:
    curves = {name: _points(records, name) for name in _CURVES}
    if not len(points := np.concatenate(list(curves.values()))):
        return
    xs = _ticks(0, max(points[:, 0].max(), 5))
    ys = _ticks(min(points[:, 1].min(), 0), points[:, 1].max())

    def place(x: float, y: float) -> tuple[float, float]:
        return float(np.interp(x, xs[[0, -1]], [_LEFT, _RIGHT])), float(
            np.interp(y, ys[[0, -1]], [_BOTTOM, _TOP])
        )

    image = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    for y in ys:
        pen.line([place(xs[0], y), place(xs[-1], y)], "#e5e7eb", 2)
        pen.text((_LEFT - 16, place(0, y)[1]), f"{y:g}", "#374151", font, anchor="rm")
    for x in xs:
        pen.text((place(x, 0)[0], _BOTTOM + 16), f"{x:g}", "#374151", font, anchor="mt")
    pen.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 56), "step", "#374151", font, anchor="mt")
    for at, (name, (title, colour)) in enumerate(_CURVES.items()):
        line = [place(*point) for point in curves[name]]
        pen.line(line, colour, 4, joint="curve")
        if len(line) < 40:
            for point in line:
                pen.circle(point, 7, colour)
        pen.text((_LEFT + 240 * at, 30), title if line else "", colour, font)
    with atomic_path(path) as temporary:
        image.reduce(2).save(temporary, "PNG")


def _points(records: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    """Return a metric's (step, value) points [n, 2]. A long run is averaged in windows."""
    points = np.array([(r["step"], r[name]) for r in records if r.get(name) is not None]).reshape(
        -1, 2
    )
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([window.mean(0) for window in np.array_split(points, _MOST_POINTS)])


def _ticks(low: float, high: float) -> np.ndarray:
    span = max(high - low, 1e-6)
    unit = 10 ** math.floor(math.log10(span / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 8)
    return np.arange(math.floor(low / gap), math.ceil((low + span) / gap) + 1) * gap
