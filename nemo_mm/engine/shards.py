"""Where a rank's share of a parameter lies in the whole tensor.

Initial weights, pretrained weights and checkpoints all go through this one description, so none
of them depends on the parallel sizes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Shard(NamedTuple):
    """A shard is a rectangular slice of the whole tensor `key`, starting at `offsets`."""

    key: str
    whole_shape: Shape
    offsets: Shape
    data: Tensor
    """The values, as a view, so that writing to it fills the parameter."""

    @property
    def slices(self) -> tuple[slice, ...]:
        pairs = zip(self.offsets, self.data.shape, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in pairs)


class RowRange(NamedTuple):
    """These consecutive rows of a parameter are consecutive in the whole tensor too."""

    key: str
    first_row: int
    rows: int
    offsets: Shape


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A placement says where one rank's parameter lies in the whole tensor."""

    key: str
    """The weight's stored name. For stacked experts it is the first expert's."""
    whole_shape: Shape
    local_shape: Shape
    row_ranges: list[RowRange]
    """The parameter's row ranges. Rows outside all of them are padding."""
    is_copy: bool
    """Whether another tensor or pipeline rank holds the same values, and saves them."""

    def shards(self, values: Tensor, start: int = 0, prefix: str = "") -> list[Shard]:
        """Cut a flat range of the parameter into shards that are views of `values`.

        `values` are the parameter's elements from `start` on, as the optimizer splits them.
        """
        flat, row_shape = values.detach().view(-1), self.local_shape[1:]
        shards = []
        for row_range in self.row_ranges:
            first = row_range.first_row * math.prod(row_shape)
            begin = max(start - first, 0)
            end = min(start + len(flat) - first, row_range.rows * math.prod(row_shape))
            at = first + begin - start
            for corner, sizes in _slices_of_flat_range((row_range.rows, *row_shape), begin, end):
                offsets = tuple(map(sum, zip(row_range.offsets, corner, strict=True)))
                data = flat[at : at + math.prod(sizes)].view(sizes)
                shards.append(Shard(prefix + row_range.key, self.whole_shape, offsets, data))
                at += data.numel()
        return shards


def _slices_of_flat_range(shape: Shape, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the corner and sizes of each slice that covers a flat range of an array, in order."""
    width = math.prod(shape[1:])
    while begin < end:
        row, column = divmod(begin, width)
        if not column and (rows := (end - begin) // width):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            begin += rows * width
        else:
            stop = min(end - row * width, width)
            for corner, sizes in _slices_of_flat_range(shape[1:], column, stop):
                yield (row, *corner), (1, *sizes)
            begin += stop - column


def place(
    key: str,
    shape: Shape,
    axis: int | None,
    rank: int,
    ranks: int,
    stacked: int = 1,
    limit: int | None = None,
) -> Placement:
    """Place a parameter that is split evenly along `axis`, or not at all if that is None.

    `stacked` matrices lie on top of each other, each split by itself.
    Rows from `limit` on are padding.
    """
    whole, offsets = list(shape), [0] * len(shape)
    if axis is not None:
        whole[axis], offsets[axis] = shape[axis] * ranks, shape[axis] // stacked * rank
    rows, row_ranges = shape[0] // stacked, []
    whole[0] = min(whole[0], limit or whole[0])
    for part in range(stacked):
        first = offsets[0] + part * rows * ranks
        real_rows = max(min(rows, whole[0] - first), 0)
        row_ranges.append(RowRange(key, part * rows, real_rows, (first, *offsets[1:])))
    is_copy = axis is None and rank > 0
    return Placement(
        key=key, whole_shape=tuple(whole), local_shape=shape, row_ranges=row_ranges, is_copy=is_copy
    )


def stack(placement: Placement, keys: Sequence[str]) -> Placement:
    """Place a parameter that holds a weight for each key, one below the other, all split alike."""
    rows, *others = placement.local_shape
    row_ranges = [
        row_range._replace(key=key, first_row=row_range.first_row + at * rows)
        for at, key in enumerate(keys)
        for row_range in placement.row_ranges
    ]
    return replace(placement, local_shape=(rows * len(keys), *others), row_ranges=row_ranges)
