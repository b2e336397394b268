"""Move a frozen tower's output from the device into the feature cache, while training goes on."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.engine.device_batch import DeviceBatch


class FeatureWriter:
    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache
        self._copies: deque[tuple[Any, dict[str, Tensor]]] = deque()
        """For each step, the event that ends its copies to the host, and the copies by name."""

    def add(self, batches: Sequence[DeviceBatch]) -> None:
        """Start this step's copies, and write those that have arrived."""
        copies = {
            name: batch.tower_output[at].to("cpu", non_blocking=True)
            for batch in batches
            if batch.tower_output
            for at, name in batch.host.cache_names.items()
        }
        event = torch.get_device_module(batches[0].device).Event()
        event.record()
        self._copies.append((event, copies))
        while self._copies and self._copies[0][0].query():
            self._write_oldest()

    def finish(self) -> None:
        while self._copies:
            self._write_oldest()

    def _write_oldest(self) -> None:
        event, copies = self._copies.popleft()
        event.synchronize()
        self._cache.put({name: copy.view(torch.uint8).numpy() for name, copy in copies.items()})
