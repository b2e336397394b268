"""Read WebDataset's tar shards, such as img2dataset writes. Media stay in their shard."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import DataShard, DataSource, RawRecord
from nemo_mm.data.sources.tar_records import PartsToRecord, kind_of_part, raw_records
from nemo_mm.data.sources.tar_samples import (
    TAR_SUFFIXES,
    TarContainer,
    container_of,
    is_tar_name,
    samples_in,
)
from nemo_mm.errors import DataError

_TAR_MARK_AT = 257
_SAMPLES_TO_JUDGE_BY = 100


class WebDatasetSource(DataSource):
    suffixes = TAR_SUFFIXES
    priority = 2

    def matches(self, path: Path, head: bytes) -> bool:
        has_mark = head[_TAR_MARK_AT:].startswith((b"ustar\x00", b"ustar  \x00"))
        return has_mark or is_tar_name(path.name)

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        _check_holds_samples(Path(path))
        return super().shards(path, dataset, split, cache)

    def _container(self, path: Path) -> TarContainer | None:
        return container_of(path)

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        return raw_records(samples_in(path), PartsToRecord(dataset))


def _check_holds_samples(path: Path) -> None:
    """Raise for an archive of media, or of a whole folder, in which no medium has a text."""
    has_lone_media = has_lone_text = False
    for sample in islice(samples_in(path), _SAMPLES_TO_JUDGE_BY):
        are_media = {bool(kind_of_part(part)) for part in sample.parts}
        if len(are_media) == 2 or sample.error:
            return
        has_lone_media |= True in are_media
        has_lone_text |= False in are_media
    if has_lone_media:
        order = " If it is a shard, pack it again with `tar --sort=name`." if has_lone_text else ""
        raise DataError(
            f"{path} is a tar archive whose media have no text next to them, such as a KEY.txt "
            f"for KEY.jpg.{order} For an archive of media, name a file of records in "
            "model.data.data_path, and the archive in model.data.image_folder."
        )
