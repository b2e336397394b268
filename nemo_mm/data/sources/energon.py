"""Read the prepared datasets and the metadatasets of Megatron-Energon. None of their code runs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.remote.paths import as_path
from nemo_mm.data.remote.patterns import is_pattern
from nemo_mm.data.sources.base import DataSource, RawRecord
from nemo_mm.data.sources.energon_blends import Member, is_metadataset, members_of
from nemo_mm.data.sources.energon_fields import SampleToRecord
from nemo_mm.data.sources.energon_meta import META, field_map_of, is_prepared, shards_of_split
from nemo_mm.data.sources.find import list_dataset
from nemo_mm.data.sources.listing import ListedFile, listed
from nemo_mm.data.sources.tar_records import raw_records
from nemo_mm.data.sources.tar_samples import TarContainer, TarSample, container_of, samples_in
from nemo_mm.errors import DataError
from nemo_mm.utils.console import counted


class EnergonSource(DataSource):
    """Reads a folder with `.nv-meta`, or a metadataset, of which `subset` may choose one member.

    A metadataset's members are joined here. `nemo_mm.data.blends` gives them their weights.
    """

    priority = -1  # it has to look at a path, which the others can claim by its prefix

    def claims(self, location: str) -> bool:
        path = as_path(location)
        return not is_pattern(path) and (is_metadataset(path) or is_prepared(path))

    def files(self, location: str, dataset: DatasetConfig, split: str) -> list[ListedFile]:
        path = as_path(location)
        members = members_of(path, split) if is_metadataset(path) else [Member(path, split)]
        if dataset.subset:
            if dataset.subset not in map(str, range(len(members))):
                raise DataError(
                    f"{path} has no subset {dataset.subset!r}. Leave `subset` out, or give the "
                    f"number of one of its datasets, from 0. It has {len(members)}."
                )
            members = [members[int(dataset.subset)]]
        return [file for member in members for file in files_of(member, dataset)]

    def _container(self, path: Path) -> TarContainer | None:
        return container_of(path)

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        convert = SampleToRecord(self.notes["fields"], dataset)
        return raw_records(_chosen_samples(path, self.notes), convert)


def files_of(member: Member, dataset: DatasetConfig) -> list[ListedFile]:
    """List a member's shards, each with all that is needed to read it alone."""
    if not is_prepared(member.path):
        return _unprepared_files(member, dataset)
    shards = shards_of_split(member.path, member.split, member.split_config)
    field_map = field_map_of(member.path, member.dataset_config)
    counts = [shard.samples or 0 for shard in shards]
    if member.is_cut and any(shard.samples is None for shard in shards):
        raise DataError(f"A `subset` needs the counts in {member.path / META}/.info.json.")
    low, high = member.bounds(sum(counts))
    files = []
    for shard, start in zip(shards, accumulate(counts, initial=0), strict=False):
        notes: dict[str, Any] = {"fields": field_map, "count": shard.samples}
        samples = shard.samples
        if member.is_cut:
            notes["range"] = first, stop = [max(low - start, 0), min(high - start, samples or 0)]
            if (samples := stop - first) <= 0:
                continue
        if shard.excluded_keys:
            notes["exclude"] = shard.excluded_keys
            samples = samples and max(samples - len(shard.excluded_keys), 0)
        files.append(replace(listed(shard.path), samples=samples, source="energon", notes=notes))
    if not files:
        raise DataError(f"The `subset` of {member.path} holds none of its {sum(counts):,} samples.")
    return files


def _unprepared_files(member: Member, dataset: DatasetConfig) -> list[ListedFile]:
    """List a member such as a file of JSON Lines, which Energon reads without preparing it."""
    own = replace(dataset, path=str(member.path), subset=None, split=None)
    if member.is_cut or (files := list_dataset(own, member.split)) is None:
        raise DataError(
            f"{member.path} has no {META}, so a metadataset cannot name it in this way. Run "
            "`energon prepare` on it, or list it in model.data.data_path."
        )
    return files


def _chosen_samples(path: Path, notes: dict[str, Any]) -> Iterator[TarSample]:
    excluded, count = set(notes.get("exclude", ())), 0
    first, stop = notes.get("range") or (0, float("inf"))
    for count, sample in enumerate(samples_in(path), 1):
        if first < count <= stop and sample.key not in excluded:
            yield sample
    if notes["count"] not in (None, count):
        raise DataError(
            f"The shard {path} holds {counted(count, 'sample')}, but had {notes['count']:,} when "
            "the dataset was prepared. Fetch it again, or run `energon prepare` again."
        )
