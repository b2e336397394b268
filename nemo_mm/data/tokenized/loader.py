"""Load shuffled batches of a tokenised table, without end, for any number of ranks."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice
from typing import Any

from nemo_mm.data.order import permutation
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import counted


class EndlessLoader:
    """Yields a `record_type` of tensors on `device`. The order depends on the seed and the epoch.

    `consumed` counts the batches handed out, not those prefetched: pass it back to resume.
    Further options, such as `root_dir` and `from_disk`, go to `tokenized_dataset`.
    """

    def __init__(
        self,
        batch_size: int,
        block_size: int,
        record_type: Any,
        device: Any = "cpu",
        dataset_name: str | None = None,
        *,
        infinite: bool = True,
        prefetch: int = 0,
        split: str = "train",
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        consumed: int = 0,
        **options: Any,
    ) -> None:
        self._table = record_type.load(
            split, block_size, dataset_name or record_type.default_dataset, **options
        )
        self._rows = min(map(len, self._table.values()), default=0)
        if not (0 <= rank < world_size and 0 < batch_size * world_size <= self._rows):
            raise ConfigError(
                f"Rank {rank} of {world_size} cannot take batches of {batch_size} from "
                f"{counted(self._rows, 'row')}."
            )
        self._batch_size, self._record_type, self._device = batch_size, record_type, device
        self._infinite, self._prefetch, self._seed = infinite, prefetch, seed
        self._rank, self._ranks = rank, world_size
        self.batches_per_epoch = self._rows // (batch_size * world_size)
        self.consumed = consumed

    def __iter__(self) -> Iterator[Any]:
        epoch_end = (self.consumed // self.batches_per_epoch + 1) * self.batches_per_epoch
        numbers = count(self.consumed) if self._infinite else iter(range(self.consumed, epoch_end))
        for batch in self._prefetched(numbers) if self._prefetch else map(self._batch, numbers):
            self.consumed += 1
            yield batch

    def _prefetched(self, numbers: Iterator[int]) -> Iterator[Any]:
        with ThreadPoolExecutor(self._prefetch) as pool:
            pending: deque[Future[Any]] = deque(
                pool.submit(self._batch, n) for n in islice(numbers, self._prefetch)
            )
            while pending:
                batch = pending.popleft().result()
                pending.extend(pool.submit(self._batch, number) for number in islice(numbers, 1))
                yield batch

    def _batch(self, number: int) -> Any:
        import torch

        epoch, place = divmod(number, self.batches_per_epoch)
        start = (place * self._ranks + self._rank) * self._batch_size
        rows = permutation(self._rows, self._seed, 0, epoch)[start : start + self._batch_size]
        tensors = {name: torch.from_numpy(array[rows]) for name, array in self._table.items()}
        if torch.device(self._device).type == "cuda":
            tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return self._record_type(
            **{name: t.to(self._device, non_blocking=True) for name, t in tensors.items()}
        )
