"""The reference's scores on disk. A pair is known by its content, whatever file it stands in."""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.dataset import Corpus
from nemo_mm.data.sample import Ids
from nemo_mm.errors import DataError
from nemo_mm.files import atomic_path

_ENTRY = np.dtype([("pair", "S32"), ("scores", "<f4", 2)])


class ScoreCache:
    """Pieces are written to every folder, and read from all."""

    def __init__(self, corpus: Corpus, folders: Sequence[Path]) -> None:
        self._corpus, self._folders = corpus, folders
        self._names: dict[int, bytes] = {}

    def read(self, items: Ids) -> NDArray[np.float32]:
        """[all items of the corpus, 2]; NaN where there is no score, or none is asked for."""
        known: dict[bytes, Any] = {}
        for path in (path for folder in self._folders for path in folder.glob("[!.]*.npy")):
            with suppress(OSError, ValueError, EOFError):  # a damaged piece is scored again
                known.update(np.load(path).tolist())
        scores = np.full((len(self._corpus), 2), np.nan, np.float32)
        for item in items.tolist():
            part, local = self._corpus.locate(item)
            (pair,) = part.samples(local)
            with suppress(DataError):  # a missing file shows when the pair is loaded
                media = [part.library.fingerprint(medium) for medium in pair.media]
                content = (
                    repr([media, pair.slots, pair.answer_starts]).encode() + pair.tokens.tobytes()
                )
                self._names[item] = hashlib.sha256(content).hexdigest()[:32].encode()
            scores[item] = pair.ratings or known.get(self._names.get(item, b""), np.nan)
        return scores

    def write(self, items: Sequence[int], scores: NDArray[np.float32]) -> None:
        entries = np.array(
            [(self._names[item], scores[item]) for item in items if item in self._names], _ENTRY
        )
        for folder in self._folders:
            with suppress(OSError), atomic_path(folder / f"{uuid.uuid4().hex}.npy") as path:
                np.save(path, entries)
