"""Find a pretrained model's files, in a folder or on the Hugging Face hub."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.errors import WeightsError, first_line
from nemo_mm.utils.files import file_digest, fingerprint, read_json
from nemo_mm.utils.progress import counting_download

log = logging.getLogger(__name__)
_DESCRIPTION_FILES = ["*.json", "*.model", "*.txt", "*.jinja"]
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_SUBFOLDERS = ["*/*"]


@dataclass(frozen=True)
class ModelFiles:
    """Where pretrained files come from: a folder, a file, or one revision of a hub model."""

    name: str
    revision: str | None = None

    def folder(self) -> Path:
        """Return the folder with the configuration and the tokenizer. No weights are fetched."""
        return self._fetch(_DESCRIPTION_FILES)

    def weight_files(self, patterns: Sequence[str] = WEIGHT_FILES) -> list[Path]:
        """Fetch and return the files of the first pattern that matches any."""
        if self.revision is None and Path(self.name).is_file():
            return [Path(self.name)]
        for pattern in patterns:
            if files := sorted(self._fetch([pattern]).glob(pattern)):
                return files
        raise WeightsError(f"{self.name} holds no weights: expected {' or '.join(patterns)}.")

    def digest(self, files: list[Path], cache: Path) -> str:
        """Hash the files' content. The hub names its files by their hash; others are read once."""
        if self.revision and all(file.is_symlink() for file in files):
            return fingerprint([file.readlink().name for file in files])
        return fingerprint([file_digest(file, cache) for file in files])

    def read(self, file: str) -> dict[str, Any] | None:
        """Return the content of one of the JSON files, or None if there is no such file."""
        path = self.folder() / file
        try:
            return read_json(path) if path.exists() else None
        except ValueError as error:
            raise WeightsError(f"{path} is not valid JSON ({error}). Fetch it again.") from error

    def model_config(self) -> dict[str, Any]:
        values = self.read("config.json")
        if not isinstance(values, dict):
            raise WeightsError(f"{self.name} has no config.json. Give a transformers model.")
        # bitsandbytes' weights are dequantised as they are read, so the model is a dense one.
        for section in (values, *values.values()):
            if isinstance(section, dict) and _is_bitsandbytes(section.get("quantization_config")):
                del section["quantization_config"]
        return values

    def image_settings(self) -> dict[str, Any]:
        """Return the settings of the image processor, which transformers keeps in either file."""
        nested = (self.read("processor_config.json") or {}).get("image_processor")
        return nested or self.read("preprocessor_config.json") or {}

    def _fetch(self, patterns: list[str]) -> Path:
        if self.revision is None:
            if not Path(self.name).is_dir():
                raise WeightsError(f"The model {self.name} is missing. Put it back.")
            return Path(self.name)
        return _snapshot(self.name, self.revision, patterns)


def _is_bitsandbytes(quantization: Any) -> bool:
    """Return whether this `quantization_config` is bitsandbytes'. Old ones name no method."""
    marks = ("load_in_4bit", "load_in_8bit")
    return isinstance(quantization, dict) and (
        quantization.get("quant_method") == "bitsandbytes" or any(map(quantization.get, marks))
    )


def locate(name: str, key: str) -> ModelFiles:
    """Pin the folder or hub model that the setting `key` names."""
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(str(path.resolve()))
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        cause = "is a file" if path.exists() else "does not exist"
        raise WeightsError(f"{key}={name} {cause}. Give a model's folder or its name on the hub.")
    try:
        return ModelFiles(name, revision=_snapshot(name, None, _DESCRIPTION_FILES).name)
    except WeightsError as error:
        raise WeightsError(f"{key}: {error}") from error


def locate_file(name: str, key: str) -> ModelFiles:
    if not (path := Path(name).expanduser()).is_file():
        raise WeightsError(f"{key}={name} {'is no file' if path.exists() else 'does not exist'}.")
    return ModelFiles(str(path.resolve()))


_snapshots: dict[tuple[str, str, str], Path] = {}


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    if revision and (known := _snapshots.get((name, revision, patterns[0]))):
        return known
    try:
        folder = _download(name, revision, patterns)
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        raise WeightsError(
            f"{name} is no folder, and the hub did not deliver it ({first_line(error)}). "
            "Check the name, log in with `hf auth login` if the model is gated, or run "
            "`nemo-mm data prepare` on a machine with a network first."
        ) from error
    _snapshots[name, folder.name, patterns[0]] = folder
    return folder


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download a snapshot, and fall back on the cached copy if that fails.

    The client turns to its cache if the hub is away, but not if the hub names a revision and then
    fails to deliver it. That must not stop a job whose files are all here.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    fetch = partial(snapshot_download, name, allow_patterns=patterns, ignore_patterns=_SUBFOLDERS)
    # Looked up first, since a download that fails may already have moved the cache's `main`.
    cached_config = try_to_load_from_cache(name, "config.json", revision=revision)
    try:
        with counting_download(f"Downloading {name.rpartition('/')[2]}") as bar:
            return Path(fetch(revision=revision, tqdm_class=bar))
    except OSError as error:
        if not isinstance(cached_config, str):
            raise
        try:  # the client refuses a copy that it knows not to be whole
            stored = fetch(revision=Path(cached_config).parent.name, local_files_only=True)
        except OSError:
            raise error from None
        log.warning("Using the stored copy of %s, as the hub failed: %s", name, first_line(error))
        return Path(stored)
