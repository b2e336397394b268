"""Have the `datasets` library fetch one split of a dataset on the hub, and no other."""

import glob
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_mm.data.remote import client
from nemo_mm.data.remote.copies import DOWNLOADS
from nemo_mm.data.remote.revisions import commit_of
from nemo_mm.errors import DataError, NetworkError, UserError, first_line
from nemo_mm.utils.files import fingerprint, read_json, write_json

log = logging.getLogger(__name__)

_SELF_DESCRIBING, _PLAIN = (".parquet", ".arrow"), (".jsonl", ".json", ".tar")


@dataclass(frozen=True)
class HubSplit:
    name: str
    """`OWNER/NAME`, with or without `@REVISION`, or a local copy of a repository."""
    split: str
    subset: str | None = None
    folder: str | None = None

    def addresses(self) -> list[str]:
        """Return the split's files, or none if only the library can make records of them."""
        with _loading(self.name):
            commit = self._commit()
            builder = client.retrying(self.name, lambda: self._builder(commit), _is_passing)
            files = builder.config.data_files or {}
            chosen = list(files[spelling_of(self.split, files, self.name)]) if files else []
        # A plain file lacks what the dataset's card says, such as the names of labels.
        needs_card = "ClassLabel" in str(builder.info.features) or getattr(
            builder.config, "field", None
        )
        suffixes = _SELF_DESCRIBING if needs_card else (*_SELF_DESCRIBING, *_PLAIN)
        return chosen if all(one.removesuffix(".gz").endswith(suffixes) for one in chosen) else []

    def load(self, cache: Path) -> Any:
        """Return the split as a `datasets.Dataset`. Without a network, an earlier one serves."""
        note = cache / DOWNLOADS / fingerprint(vars(self)) / "split.json"
        try:
            commit = self._commit()
        except (NetworkError, DataError) as error:
            if (table := self._stored_copy(note)) is None:
                raise
            log.warning("Using the stored copy of %s, as the hub failed: %s", self.name, error)
            return table
        if commit and (table := _noted_table(note, commit)) is not None:
            return table
        with _loading(self.name):
            table = client.retrying(self.name, lambda: self._fetch(commit), _is_passing)
        if commit:
            files = [part["filename"] for part in table.cache_files]
            with suppress(OSError):  # the cache may be read-only
                write_json(note, {"commit": commit, "files": files})
        return table

    def _stored_copy(self, note: Path) -> Any:
        if (table := _noted_table(note, None)) is None and "@" not in self.name:
            with suppress(DataError):  # the library may have all splits in its cache
                return load_split(self.name, self.split, self.subset, folder=self.folder)
        return table

    @property
    def _repository(self) -> str:
        return self.name if Path(self.name).is_dir() else self.name.partition("@")[0]

    def _commit(self) -> str | None:
        if Path(self.name).is_dir() or self._repository.count("/") != 1:
            return None
        return commit_of(self._repository, self.name.partition("@")[2] or None)

    def _builder(self, commit: str | None, **options: Any) -> Any:
        import datasets

        options = options or {"data_dir": self.folder}
        return datasets.load_dataset_builder(
            self._repository, self.subset, revision=commit, **options
        )

    def _fetch(self, commit: str | None) -> Any:
        builder = self._builder(commit)
        files = builder.config.data_files or {}
        is_prepared = Path(builder.cache_dir, "dataset_info.json").exists()
        if len(files) > 1 and not is_prepared:
            split = spelling_of(self.split, files, self.name)
            # A card's features, such as the names of labels, are dropped once files are named.
            features, own = builder.info.features, {split: list(map(glob.escape, files[split]))}
            builder = self._builder(commit, data_files=own, features=features)
            builder.download_and_prepare(verification_mode="no_checks")
        else:
            builder.download_and_prepare()
        return builder.as_dataset(spelling_of(self.split, builder.info.splits, self.name))


def _noted_table(note: Path, commit: str | None) -> Any:
    """Open the library's files of an earlier load, which it could not find again by itself."""
    import datasets

    with suppress(OSError, ValueError, LookupError):
        if commit in (None, (noted := read_json(note))["commit"]):
            return datasets.concatenate_datasets([*map(datasets.Dataset.from_file, noted["files"])])
    return None


def _is_passing(error: BaseException | None) -> bool:
    """Return whether the network has caused an error, and not the dataset."""
    from huggingface_hub.errors import HfHubHTTPError

    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code in (408, 429) or error.response.status_code >= 500
        is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        if is_transport or isinstance(error, ConnectionError | TimeoutError):
            return True
        error = error.__cause__
    return False


def load_split(
    name: str,
    split: str,
    subset: str | None = None,
    from_disk: bool = False,
    folder: str | None = None,
) -> Any:
    """Load a whole dataset, from the hub or as `save_to_disk` wrote it, and return one split."""
    import datasets

    with _loading(name):
        if from_disk:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, subset, data_dir=folder)
    is_split = not isinstance(loaded, datasets.DatasetDict)
    return loaded if is_split else loaded[spelling_of(split, loaded, name)]


def spelling_of(split: str, splits: Collection[str], name: object) -> str:
    spellings = ("validation", "valid", "val", "dev") if split.startswith("val") else ()
    for spelling in (split, *spellings):
        if spelling in splits:
            return spelling
    raise DataError(
        f"The dataset {name} has no split {split!r}, only {', '.join(map(str, splits))}."
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # its own errors, the hub client's and Arrow's
        raise DataError(f"Cannot load the dataset {name}: {first_line(error)}") from error
