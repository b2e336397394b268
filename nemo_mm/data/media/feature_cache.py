"""Cache a frozen tower's output on disk, in one file per media item.

Nothing is evicted: with each media item needed once per epoch, whatever is kept is as good as any.
"""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.utils.files import atomic_path

log = logging.getLogger(__name__)


class FeatureCache:
    def __init__(self, cache: Path, tower: str, limit_bytes: float, writers: int) -> None:
        """Open the cache of one tower.

        `tower` identifies its weights, shape and precision. The limit holds for all towers.
        """
        self._root = cache / "features"
        self._limit = limit_bytes
        self._writers = writers
        self._folder = self._root / tower
        self._room: float | None = None

    @property
    def is_empty(self) -> bool:
        return not self._folder.is_dir()

    def get(self, name: str) -> NDArray[Any] | None:
        try:
            return np.load(self._path(name))
        except (OSError, ValueError, EOFError):  # absent or damaged: it is computed again
            return None

    def put(self, name: str, features: NDArray[Any]) -> None:
        if self._room is None:
            files = (
                Path(folder, file) for folder, _, files in os.walk(self._root) for file in files
            )
            used = sum(path.stat().st_size for path in files if not path.name.startswith("."))
            self._room = (self._limit - used) / self._writers
        if self._room < 0:
            return
        self._room -= features.nbytes + 128  # with NumPy's header
        try:
            if self._room < 0:
                raise OSError("it has reached model.data.feature_cache_gib")
            with atomic_path(self._path(name)) as path:
                np.save(path, features)
        except OSError as error:
            self._room = -1
            log.warning("No more features go into %s: %s.", self._root, error)

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / f"{name}.npy"
