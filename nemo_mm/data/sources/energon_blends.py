"""Flatten an Energon metadataset, whose blends may nest, into datasets and their weights."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from nemo_mm.data.remote.paths import AnyPath, as_path
from nemo_mm.data.sources.energon_meta import expect, named_split, read_mapping
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import address_problem, protocol_of
from nemo_mm.utils.console import quoted

_DEEPEST = 32
_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
_REFUSED = {
    "join": "Write the joined parts into one set of shards",
    "aux": "Remove it, and name the media's folder or tars in model.data.image_folder",
}
# Subflavors are labels for a task encoder's code, and the multiplier tunes Energon's own order.
_WITHOUT_EFFECT = ("subflavor", "subflavors", "shuffle_over_epochs_multiplier")
_KEYS = (
    *("path", "blend", "blend_epochized", "datasets", "weight", "repetitions", "subset"),
    *("split_part", "dataset_config", "split_config", *_WITHOUT_EFFECT),
)


@dataclass(frozen=True)
class Member:
    """Describes one dataset of a metadataset."""

    path: AnyPath
    split: str
    dataset_config: str | None = None
    split_config: str | None = None
    first: int = 0
    stop: int | None = None
    """`first` and `stop` bound the samples by their numbers."""
    shares: tuple[float, float] = (0.0, 1.0)
    """The part that is taken of what those leave."""
    weight: float | None = None
    """Its share of all draws. Without one, an epoch holds each sample `repetitions` times."""
    repetitions: float = 1.0

    @property
    def is_cut(self) -> bool:
        return (self.first, self.stop, self.shares) != (0, None, (0.0, 1.0))

    def bounds(self, total: int) -> tuple[int, int]:
        stop = total if self.stop is None else min(self.stop, total)
        first = min(self.first, stop)
        low, high = (first + int(share * (stop - first)) for share in self.shares)
        return low, high


def is_metadataset(path: AnyPath) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def members_of(file: AnyPath, split: str, depth: int = 0) -> list[Member]:
    if depth > _DEEPEST:
        raise DataError(f"The metadataset {file} names itself, directly or through others.")
    content = read_mapping(file)
    if "splits" not in content:
        raise DataError(
            f"{file} is no Energon metadataset, as it has no `splits`. For a prepared dataset, "
            "name the folder that holds .nv-meta. A file of settings goes in +conf=FILE."
        )
    splits = expect(content["splits"], dict, file, "`splits`")
    name = named_split(split, splits, file)
    return _members(splits[name], file, name, depth)


def _members(node: Any, file: AnyPath, split: str, depth: int) -> list[Member]:
    _check_keys(expect(node, dict, file, "each dataset"), file)
    split = str(node.get("split_part") or split)
    kind = next((key for key in ("blend", "datasets", "blend_epochized") if key in node), None)
    if kind is None:
        members = _named(node, file, split, depth)
    elif depth > _DEEPEST or not (children := expect(node[kind], list, file, f"`{kind}`")):
        raise DataError(f"{file}: a `{kind}` is empty, or holds itself.")
    else:
        groups = [(child, _members(child, file, split, depth + 1)) for child in children]
        members = (_repeated if kind == "blend_epochized" else _weighted)(groups, file)
    if subset := node.get("subset"):
        return [_cut(member, subset, file) for member in members]
    return members


def _check_keys(node: dict[str, Any], file: AnyPath) -> None:
    for key, remedy in _REFUSED.items():
        if node.get(key):
            raise DataError(f"{file} uses `{key}`, which is not supported. {remedy}.")
    if unknown := [key for key in node if key not in _KEYS and node[key] is not None]:
        raise DataError(f"{file} has the unknown key {unknown[0]!r}. Known: {', '.join(_KEYS)}.")


def _named(node: dict[str, Any], file: AnyPath, split: str, depth: int) -> list[Member]:
    name = expect(node.get("path"), str, file, "a dataset's `path`")
    if protocol_of(name) and (problem := address_problem(name)):
        raise DataError(f"{file}: {problem}.")
    path = as_path(name) if protocol_of(name) or name.startswith("/") else file.parent / name
    if is_metadataset(path):
        return members_of(path, split, depth + 1)
    if not path.exists():
        raise DataError(f"{file} names the dataset {path}, which does not exist.")
    configs = (node.get(key) and str(node[key]) for key in ("dataset_config", "split_config"))
    return [Member(path, split, *configs)]  # type: ignore[arg-type]


def _weighted(groups: list[tuple[Any, list[Member]]], file: AnyPath) -> list[Member]:
    weights = [_number(node, "weight", "repetitions", file) for node, _ in groups]
    if not (total := sum(weights)):
        raise DataError(f"{file}: the weights of a blend are all 0.")
    if any(len(members) > 1 and members[0].weight is None for _, members in groups):
        raise DataError(f"{file}: a `blend` cannot hold a `blend_epochized`. Use one of them.")
    return [
        replace(member, weight=weight / total * (1 if member.weight is None else member.weight))
        for weight, (_, members) in zip(weights, groups, strict=True)
        for member in members
    ]


def _repeated(groups: list[tuple[Any, list[Member]]], file: AnyPath) -> list[Member]:
    if any(len(members) > 1 and members[0].weight is not None for _, members in groups):
        raise DataError(f"{file}: a `blend_epochized` cannot hold a `blend`. Use one of them.")
    counts = [_number(node, "repetitions", "weight", file) for node, _ in groups]
    return [
        replace(member, weight=None, repetitions=count * member.repetitions)
        for count, (_, members) in zip(counts, groups, strict=True)
        for member in members
    ]


def _number(node: dict[str, Any], key: str, misplaced: str, file: AnyPath) -> float:
    if misplaced in node:
        raise DataError(f"{file}: this kind of blend takes `{key}`, not `{misplaced}`.")
    try:
        number = float(node.get(key, 1))  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise DataError(f"{file}: `{key}` must be a number from 0 up, not {quoted(node[key])}.")
    return number


def _cut(member: Member, subset: Any, file: AnyPath) -> Member:
    """Narrow a member to a `subset`. An outer range applies within the inner ones."""
    edges = expect(subset, dict, file, "`subset`").get("range")
    first, stop = edges if isinstance(edges, list) and len(edges) == 2 else (None, None)
    stop = (None if type(first) is int else "100%") if stop == "end" else stop
    if type(first) is int and (stop is None or type(stop) is int):
        if first >= 0 and (stop is None or stop > first) and not member.is_cut:
            return replace(member, first=first, stop=stop)
    elif all(found := [_PERCENTAGE.fullmatch(str(edge)) for edge in (first, stop)]):
        (start, end), (low, high) = (float(one[1]) / 100 for one in found if one), member.shares
        if start < end <= 1:
            return replace(member, shares=(low + start * (high - low), low + end * (high - low)))
    raise DataError(
        f"{file}: a subset's `range` must be like [0%, 80%], or on a dataset itself like "
        f"[100, 200] or [100, end], not {quoted(edges)}."
    )
