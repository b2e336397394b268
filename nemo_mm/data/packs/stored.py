"""Read and write NeVA's packed IndexedDataset.

A document is a pack: bounds, tokens, labels and pixels.
"""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig, DatasetConfig, SourceOptions
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, PlaceholderSpan, Sample
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import (
    atomic_path,
    cache_folder,
    file_digest,
    fingerprint,
    naming_full_disk,
    new_checksum,
    read_json,
    write_json,
)
from nemo_mm.utils.patching import hide_package

FORMAT = 1  # of the settings file beside the packs
MODES = (0, 0, 0, 1)  # of a pack's four items
_SAME_SETTINGS = "Pack and train with the same tokenizer, tower, projector and use_im_start_end."


class StoredPacks:
    def __init__(self, entry: DatasetConfig, data: DataConfig, processor: Processor) -> None:
        self.name = str(Path(entry.path).expanduser()).removesuffix(".idx").removesuffix(".bin")
        self._stored, self._processor = _open(self.name), processor
        self._side = image_side(processor)
        recorded = _read_settings(Path(f"{self.name}.json"), processor)
        self.digest = file_digest(Path(f"{self.name}.idx"), cache_folder(data.cache_dir))
        self._checksums = recorded.get("checksums")
        if recorded.get("index", self.digest) != self.digest:
            raise DataError(
                f"{self.name}.idx is damaged, or is not the file that {self.name}.json describes. "
                "Copy or pack it again; if another tool has packed it anew, delete the .json."
            )
        self.library = processor.library(SourceOptions(), Path())
        sizes = self._stored.sequence_lengths.reshape(-1, len(MODES))[: entry.max_samples]
        none = np.zeros(len(sizes), np.int32)
        frames = sizes[:, 3] // (3 * self._side**2)
        self.columns = {"length": sizes[:, 1], "frames": frames, "is_pair": none, "was_cut": none}
        self.columns["targets"] = sizes[:, 1] // 4  # for balancing only; the index does not say
        self.metadata = {"total": len(sizes), "formats": {"packs": len(sizes)}}
        self._check_sizes(sizes, processor.supervision.limit)

    def __len__(self) -> int:
        return len(self.columns["length"])

    def problem(self, item: int, message: str) -> Problem:
        return Problem(self.name, item, None, message)

    def problems(self) -> list[Problem]:
        return []

    def samples(self, item: int) -> list[Sample]:
        bounds, tokens, labels, pixels = items = [self._stored[4 * item + at][0] for at in range(4)]
        if self._checksums and self._checksums[item : item + 1] != [_checksum(items)]:
            raise DataError(
                f"{self.name}.bin, pack {item}: it is damaged, as its checksum in {self.name}.json "
                "shows. Copy or pack it again."
            )
        images = list(pixels.reshape(-1, 1, 3, self._side, self._side).transpose(0, 1, 3, 4, 2))
        try:
            spans = pairwise(bounds.astype(int))
            samples = [self._sample(tokens[a:b], labels[a:b]) for a, b in spans]
            # A sample without an image still uses up one stored image, of zeros.
            if (needed := sum(max(len(s.placeholders), 1) for s in samples)) != len(images):
                raise DataError(
                    f"its samples need {counted(needed, 'image')}, but it holds {len(images)}"
                )
        except DataError as error:
            raise DataError(f"{self.name}, pack {item}: {error}. {_SAME_SETTINGS}") from error
        for sample in samples:
            sample_images = [images.pop(0) for _ in range(max(len(sample.placeholders), 1))][
                : len(sample.placeholders)
            ]
            sample.media = [
                MediaItem("image", image, 1, self._side, self._side) for image in sample_images
            ]
        return samples

    def _sample(self, stored_tokens: NDArray[Any], stored_labels: NDArray[Any]) -> Sample:
        """Undo the label shift. The last token is no input, so only its label matters."""
        tokens = np.append(stored_tokens, stored_labels[-1]).clip(0).astype(np.int64)
        labels = np.append(-1, stored_labels).astype(np.int64)
        labels[labels < 0] = IGNORE_INDEX
        processor = self._processor
        if max(tokens.max(), labels.max()) >= max(
            len(processor.tokenizer), processor.spec.decoder.vocab_size
        ):
            raise DataError(f"it holds the id {tokens.max()}, which the tokenizer lacks")
        return Sample(tokens, labels, placeholders=self._placeholder_spans(tokens[:-1]))

    def _placeholder_spans(self, tokens: Ids) -> list[PlaceholderSpan]:
        """Find the placeholder spans by their tokens, as this format alone records no positions."""
        marks, find = self._processor.spec.marks, self._processor.tokenizer.token_id
        starts, ends = (np.flatnonzero(tokens == find(m)) for m in (marks.start[0], marks.end[0]))
        image = MediaItem("image", None, 1, self._side, self._side)
        features = self._processor.media.layout(image).num_features
        expected = features + 2 if marks.keeps_ends else features
        if len(ends) == len(starts) - 1 and len(tokens) - starts[-1] == expected - 1:
            ends = np.append(ends, len(tokens))  # the shift took the end of a closing image
        if len(starts) != len(ends) or any(ends - starts + 1 != expected):
            block_lengths = (
                (ends - starts[: len(ends)] + 1).tolist() if len(starts) >= len(ends) else "?"
            )
            raise DataError(
                f"its media blocks have {block_lengths} tokens, but this model needs {expected}"
            )
        return [
            PlaceholderSpan(at, int(start) + marks.keeps_ends, features)
            for at, start in enumerate(starts)
        ]

    def _check_sizes(self, sizes: NDArray[Any], limit: int) -> None:
        if any(sizes[:, 3] % (3 * self._side**2)):
            raise DataError(f"{self.name} holds no images of {self._side} pixels. {_SAME_SETTINGS}")
        if len(sizes) and sizes[:, 1].max() > limit:
            raise DataError(
                f"{self.name} holds packs of up to {sizes[:, 1].max()} tokens. Raise "
                "model.encoder_seq_length to that, or pack again."
            )
        for item in range(min(len(sizes), 16)):  # settings that do not fit show at once
            self.samples(item)


def image_side(processor: Processor) -> int:
    if processor.spec.tower is None:
        raise ConfigError("Stored packs hold images, so they need a model with a vision encoder.")
    if len(processor.spec.marks.start) != 1:
        raise ConfigError(
            "Stored packs need NeVA's media tokens. Train this model from the records."
        )
    side = processor.spec.tower.image_size
    if processor.media.encoder_input(MediaItem("image", None, 1, side, 2 * side)).frames > 1:
        raise ConfigError(
            "Stored packs hold each image whole, which rules out model.data.crop_to_patches. "
            "Train from the records."
        )
    return side


def _open(prefix: str) -> Any:
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for path in (index, data):
        if not path.is_file():
            raise DataError(
                f"{path} does not exist. With model.data.packed_sequence=true, data_path is the "
                "prefix of a .bin and an .idx file, as `nemo-mm data pack` writes them."
            )

    class Dataset(_indexed_dataset().IndexedDataset):  # type: ignore[misc]
        def __del__(self) -> None:
            """Megatron's fails, with a traceback, for a dataset that could not be opened."""

    try:
        stored = Dataset(prefix, multimodal=True)
    except (AssertionError, ValueError, KeyError, AttributeError, IndexError) as error:
        raise DataError(f"{index} is cut short, or is no index of NeVA's packs.") from error
    lengths, modes = stored.sequence_lengths, stored.index.sequence_modes  # its property raises
    if len(lengths) % 4 or (modes.reshape(-1, 4) != MODES).any():
        raise DataError(f"{index} does not hold NeVA's packs, which have four items each.")
    if data.stat().st_size != 4 * lengths.sum(dtype=np.int64):
        raise DataError(
            f"{data} is cut short, or does not belong to {index}. Copy or pack it again."
        )
    return stored


def write_packs(prefix: Path, packs: Iterable[list[NDArray[Any]]], processor: Processor) -> None:
    """Write packs. The index is renamed last, and the reader checks the data's size against it."""
    import torch

    checksums, way_out = [], "choose another --output_dir"
    with (
        naming_full_disk(prefix.parent, way_out),
        atomic_path(Path(f"{prefix}.idx")) as index,
        atomic_path(Path(f"{prefix}.bin")) as data,
    ):
        builder = _indexed_dataset().IndexedDatasetBuilder(
            str(data), dtype=np.float32, multimodal=True
        )
        for items in packs:
            for item, mode in zip(items, MODES, strict=True):
                builder.add_item(torch.from_numpy(item.astype(np.float32)), mode)
            builder.end_document()
            checksums.append(_checksum(items))
        builder.finalize(str(index))
        digest = hashlib.sha256(index.read_bytes()).hexdigest()
        described = {"format": FORMAT, "settings": _settings(processor), "index": digest}
        write_json(Path(f"{prefix}.json"), described | {"checksums": checksums})


def _checksum(items: list[NDArray[Any]]) -> str:
    total = new_checksum()
    for item in items:
        total.update(np.ascontiguousarray(item, np.float32).data)
    return total.hexdigest()[:16]


def _indexed_dataset() -> Any:
    """Import Megatron's format. A broken Transformer Engine would fail that, and is not needed.

    A run that trains with Transformer Engine has imported it by now.
    """
    hide_package("transformer_engine")
    from megatron.core.datasets import indexed_dataset

    return indexed_dataset


def _settings(processor: Processor) -> dict[str, Any]:
    """Return the settings to store: NeVA's files hold none, so a mismatch would train silently."""
    tower = processor.spec.tower
    vocabulary = processor.tokenizer.pretrained.get_vocab()
    assert tower is not None
    return {
        "tokenizer": fingerprint(vocabulary),
        "picture size": tower.image_size,
        "pixel normalisation": [tower.mean, tower.std],
    }


def _read_settings(path: Path, processor: Processor) -> dict[str, Any]:
    """Return the settings file, and raise unless it fits. NeVA's own packs have none."""
    if not path.exists():
        return {}
    try:
        recorded = read_json(path)
        version, settings = recorded["format"], recorded["settings"]
    except (ValueError, KeyError, TypeError):
        return {}  # another file of that name
    if version > FORMAT:
        raise DataError(
            f"{path} has format {version}, and this nemo_mm reads {FORMAT}. Upgrade it."
        )
    if others := [
        name for name, value in _settings(processor).items() if settings.get(name) != value
    ]:
        raise DataError(f"{path} says that the packs have another {others[0]}. {_SAME_SETTINGS}")
    return dict(recorded)
