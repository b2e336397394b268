"""Cache the reference's scores on disk, keyed by a sample's content, whatever file it is in.

A resumed run may have lost the reference's weights, and then depends on these files. So the keys
hold values only, and no name of a class or a module.
"""

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_mm.data.sample import Ids
from nemo_mm.errors import DataError
from nemo_mm.models.family import family_of
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.files import atomic_path, changed_fields, fingerprint


class ScoreCache:
    """Stores scores in the run's folder, for its resumes, and in the cache, for other runs."""

    def __init__(self, setup: TrainSetup, identity: str, dtype: torch.dtype) -> None:
        self._corpus, objective = setup.data.corpus, setup.objective
        self._width = 2 if objective.sample_format == "pair" else 1
        model = [
            changed_fields(setup.spec.without_sources()),
            code_identity(type(family_of(setup.spec))),
        ]
        precision = [str(dtype), setup.config.model.fp8_options()]
        reduction = [self._width, objective.reference_cache_key()]
        key = fingerprint([identity, model, setup.vocabulary.size, precision, reduction])
        homes = (setup.config.exp_manager.run_folder, setup.cache)
        self._folders = [home / "reference" / key for home in homes]
        self._names: dict[int, bytes] = {}

    def read(self, items: Ids, reads_stored_scores: bool) -> NDArray[np.float32]:
        """Return scores [all items of the corpus, their sequences], NaN where none is known."""
        known = read_scores(self._folders)
        scores = np.full((len(self._corpus), self._width), np.nan, np.float32)
        for item in items.tolist():
            part, local = self._corpus.locate(item)
            (sample,) = part.samples(local)
            with suppress(DataError):  # a missing file shows when the sample is loaded
                media = [part.library.fingerprint(media_item) for media_item in sample.media]
                described = json.dumps([media, sample.placeholders, sample.answer_starts])
                content = described.encode() + sample.tokens.tobytes() + sample.labels.tobytes()
                self._names[item] = score_name(content)
            stored = sample.ratings if reads_stored_scores else None
            scores[item] = stored or known.get(self._names.get(item, b""), np.nan)
        return scores

    def write(self, items: Sequence[int], scores: NDArray[np.float32]) -> None:
        entries = np.array(
            [(self._names[item], scores[item]) for item in items if item in self._names],
            [("sample", "S32"), ("scores", "<f4", (self._width,))],
        )
        for folder in self._folders:
            with suppress(OSError), atomic_path(folder / f"{uuid.uuid4().hex}.npy") as path:
                np.save(path, entries)


def score_name(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


def read_scores(folders: Iterable[Path]) -> dict[bytes, Any]:
    known: dict[bytes, Any] = {}
    for path in (path for folder in folders for path in folder.glob("[!.]*.npy")):
        with suppress(OSError, ValueError, EOFError):  # a damaged file's samples are scored again
            known.update(np.load(path).tolist())
    return known
