"""Say when a clip shows each of its frames, and which of them lie in a range of time."""

from bisect import bisect_left
from typing import NamedTuple

from nemo_mm.errors import DataError

MAX_FRAMES = 3_000_000
_ROUNDING_SECONDS = 1e-3  # Matroska keeps times in milliseconds
_GLIMPSE_SECONDS = 0.05


class TimeRange(NamedTuple):
    """Holds two times in seconds from a clip's beginning. An `end` of None is the clip's end."""

    start: float = 0.0
    end: float | None = None

    def __str__(self) -> str:
        return f"{self.start:g} s to " + ("the end" if self.end is None else f"{self.end:g} s")

    def check_order(self, name: str) -> None:
        if self.start < 0 or (self.end is not None and self.end <= self.start):
            raise DataError(f"the range {self} of {name} is empty; it must end after it starts")

    def outside_error(self, name: str, seconds: float) -> DataError:
        return DataError(
            f"the range {self} lies outside {name}, which lasts {seconds:.2f} s; "
            "give the start and the end in seconds from the clip's beginning"
        )


WHOLE = TimeRange()


class Timeline(NamedTuple):
    stamps: list[int]
    """The timestamps of the frames shown, in order; empty if the container does not say."""
    key_stamps: list[int]
    total: int
    seconds: float
    seconds_per_tick: float = 0.0

    def cut(self, times: TimeRange, name: str) -> tuple[range, float]:
        """Return the frames within `times`, and how many seconds of the clip that covers."""
        if times == WHOLE:
            return range(self.total), self.seconds
        if times.start >= self.seconds:
            raise times.outside_error(name, self.seconds)
        end = self.seconds if times.end is None else min(times.end, self.seconds)
        first, stop = self._first_from(times.start), self._first_from(end)
        # The frame before still shows at the start. A mere glimpse of it may be of another scene.
        if first and (first == stop or self._time(first) - times.start > _GLIMPSE_SECONDS):
            first -= 1
        return range(first, max(stop, first + 1)), end - times.start

    def _first_from(self, time: float) -> int:
        return bisect_left(range(self.total), time - _ROUNDING_SECONDS, key=self._time)

    def _time(self, index: int) -> float:
        if self.stamps and index < self.total:
            return (self.stamps[index] - self.stamps[0]) * self.seconds_per_tick
        return index * self.seconds / self.total


def check_frames(count: int, name: str) -> None:
    if count > MAX_FRAMES:
        raise DataError(f"{name} is over the limit of {MAX_FRAMES:,} frames; cut it")
