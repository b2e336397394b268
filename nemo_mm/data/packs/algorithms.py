"""Pack samples into bins. Each function takes lengths and returns non-empty bins of indices."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence

from nemo_mm.data.order import permutation
from nemo_mm.errors import DataError

Bins = list[list[int]]
_SHUFFLED_RUN = 20_000


def first_fit(lengths: Sequence[int], capacity: int, order: Sequence[int]) -> Bins:
    """Put each sample into the earliest bin with room, found in a tree of the bins' room."""
    _check(lengths, capacity, order)
    leaves = 1 << len(order).bit_length()
    room, bins = [capacity] * (2 * leaves), list[list[int]]()
    for item in order:
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < lengths[item])
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(item)
        room[node] -= lengths[item]
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return bins


def next_fit(lengths: Sequence[int], capacity: int, order: Sequence[int]) -> Bins:
    _check(lengths, capacity, order)
    bins, room = list[list[int]](), -1
    for item in order:
        if lengths[item] > room:
            bins.append([])
            room = capacity
        bins[-1].append(item)
        room -= lengths[item]
    return bins


def greedy_knapsack(lengths: Sequence[int], capacity: int, order: Sequence[int]) -> Bins:
    """Fill one bin at a time with the longest sample that fits; of equals, the later first."""
    _check(lengths, capacity, order)
    waiting = defaultdict(list)
    for item in order:
        waiting[lengths[item]].append(item)
    sizes, bins = sorted(waiting), list[list[int]]()
    while sizes:
        bins.append([])
        room = capacity
        while fitting := bisect_right(sizes, room):
            size = sizes[fitting - 1]
            bins[-1].append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                del sizes[fitting - 1]
    return bins


def _check(lengths: Sequence[int], capacity: int, order: Sequence[int]) -> None:
    if (longest := max((lengths[item] for item in order), default=0)) > capacity:
        raise DataError(f"A sample of {longest} tokens does not fit into a pack of {capacity}.")


def pack(algorithm: str, lengths: Sequence[int], capacity: int, seed: int, group: int) -> Bins:
    """Pack samples with the named algorithm.

    `group` is the number of neighbouring samples that the knapsack looks at together.
    """
    in_order = range(len(lengths))
    shuffled = permutation(len(lengths), seed, stream=0).tolist()
    longest_first = sorted(in_order, key=lambda item: -lengths[item])
    choices: dict[str, tuple[Callable[..., Bins], Sequence[int], int]] = {
        "first_fit_decreasing": (first_fit, longest_first, len(lengths)),
        "first_fit_shuffle": (first_fit, shuffled, _SHUFFLED_RUN),
        "shuffle_and_pack": (next_fit, shuffled, len(lengths)),
        "greedy_knapsack": (greedy_knapsack, in_order, group),
    }
    fill, order, run = choices[algorithm]
    starts = range(0, len(order), max(run, 1))
    return [
        members
        for start in starts
        for members in fill(lengths, capacity, order[start : start + run])
    ]
