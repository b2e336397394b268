"""The replicas of a loaded model, which divide the questions among them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:  # it loads Megatron
    from nemo_mm.engine.runtime import Runtime

T = TypeVar("T")


class Replicas:
    """Without a runtime, this process is the only one. Else all ranks call the methods together."""

    def __init__(self, runtime: "Runtime | None" = None) -> None:
        self._runtime = runtime
        self.count, self._own = (runtime.dims.dp, runtime.dp_rank) if runtime else (1, 0)
        self.is_rank_zero = runtime is None or runtime.is_rank_zero

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return the items of this rank's replica."""
        return items[self._own :: self.count]

    def join(self, results: list[T]) -> list[T]:
        """Return the results for all items, from those that the last stages have for the shares."""
        if (runtime := self._runtime) is None:
            return results
        reports = runtime.reports_metrics and runtime.pp_rank == runtime.dims.pp - 1
        shares = dict(filter(None, runtime.gather((self._own, results) if reports else None)))
        total = sum(map(len, shares.values()))
        return [shares[at % self.count][at // self.count] for at in range(total)]

    def union(self, found: dict[int, T]) -> dict[int, T]:
        """Return what any rank has found."""
        of_ranks = self._runtime.gather(found) if self._runtime else [found]
        return {key: value for own in of_ranks for key, value in own.items()}

    def of_rank_zero(self, value: T) -> T:
        return self._runtime.broadcast(value, source=0) if self._runtime else value

    def failing_together(self) -> AbstractContextManager[None]:
        """Raise on all ranks a `UserError` that any meets in the block."""
        return self._runtime.raise_on_all_ranks() if self._runtime else nullcontext()
