"""Cache the reference's scores on disk, keyed by a sample's content, whatever file it is in.

A resumed run may have lost the reference's weights, and then depends on these files. So the keys
hold values only, and no name of a class or a module.
"""

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_mm.data.index.code_key import media_code_key
from nemo_mm.data.sample import Ids
from nemo_mm.errors import DataError, JobError
from nemo_mm.models.family import family_of
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.entries import array_chunks, read_array, write_entry
from nemo_mm.utils.files import (
    changed_fields,
    checksum,
    fingerprint,
    naming_full_disk,
    writing_to_cache,
)

log = logging.getLogger(__name__)


class ScoreCache:
    """Stores scores in the run's folder, for its resumes, and in the cache, for other runs."""

    def __init__(self, setup: TrainSetup, identity: str, dtype: torch.dtype) -> None:
        self._corpus, objective = setup.data.corpus, setup.objective
        self._partners = setup.partners
        self._width = 2 if objective.sample_format == "pair" or self._partners else 1
        model = [
            changed_fields(setup.spec.without_sources()),
            code_identity(type(family_of(setup.spec))),
        ]
        precision = [str(dtype), setup.config.model.fp8_options()]
        reduction = [self._width, objective.reference_cache_key()]
        key = fingerprint([identity, model, setup.vocabulary.size, precision, reduction])
        # A run keeps its own scores through an upgrade. Others get only what they would compute.
        classes = type(setup.processor.media), type(family_of(setup.spec))
        code = [media_code_key(*classes), code_identity(type(objective))]
        self._own = setup.config.exp_manager.run_folder / "reference" / key
        self._shared = setup.cache / "reference" / fingerprint([key, code])
        self._unwritable = set[Path]()
        self.names: dict[int, bytes] = {}
        """For the items whose media can be read, the hash of their content."""

    def names_of(self, items: Iterable[int]) -> dict[int, bytes]:
        """Hash these items' tokens and media. This reads the media's files."""
        names = {}
        for item in items:
            part, local = self._corpus.locate(item)
            (sample,) = part.samples(local)
            if partners := self._partners:
                partner = partners.of(np.array([item]))[item]
                sample = partners.paired(sample, partners.mismatched(sample, partner))
            with suppress(DataError):  # a missing file shows when the sample is loaded
                media = [part.library.fingerprint(media_item) for media_item in sample.media]
                described = json.dumps([media, sample.placeholders, sample.answer_starts])
                ids = np.concatenate([sample.tokens, sample.labels], dtype="<i8")
                names[item] = checksum(described.encode() + ids.tobytes()).encode()
        return names

    def check_unchanged(self, items: list[int]) -> None:
        """Raise an error if these items' media are not those that they were named by."""
        now = self.names_of(items)
        for item in items:
            if item in self.names and now.get(item) != self.names[item]:
                problem = self._corpus.problem(item, "its media changed while they were read")
                raise DataError(f"{problem}. Start again once nothing writes to them.")

    def read(self, items: Ids, reads_stored_scores: bool) -> NDArray[np.float32]:
        """Return scores [all items of the corpus, their sequences], NaN where none is known."""
        own, shared = _read(self._own), _read(self._shared)
        scores = np.full((len(self._corpus), self._width), np.nan, np.float32)
        borrowed = {}
        for item in items.tolist():
            part, local = self._corpus.locate(item)
            name = self.names.get(item, b"")
            if reads_stored_scores and (stored := part.samples(local)[0].ratings):
                scores[item] = stored
            elif name in own:
                scores[item] = own[name]
            elif name in shared:
                scores[item] = borrowed[name] = shared[name]
        self.keep(borrowed)  # the cache may be cleared before the run resumes
        return scores

    def write(self, items: Sequence[int], scores: NDArray[np.float32]) -> None:
        named = {self.names[item]: scores[item] for item in items if item in self.names}
        self.keep(named)
        self._write(self._shared, named, writing_to_cache)

    def keep(self, scores: Mapping[bytes, Any]) -> None:
        """Store scores for this run alone."""
        self._write(self._own, scores, _writing_to_run)

    def _write(
        self,
        folder: Path,
        scores: Mapping[bytes, Any],
        writing: Callable[[Path], AbstractContextManager[None]],
    ) -> None:
        if not scores or folder in self._unwritable:
            return
        rows = np.array([*scores.items()], [("sample", "S32"), ("scores", "<f4", (self._width,))])
        try:
            with writing(folder.parent):
                write_entry(folder / f"{uuid.uuid4().hex}.entry", array_chunks(rows))
        except (JobError, OSError) as error:
            self._unwritable.add(folder)
            log.warning("The reference's scores are not stored. %s", error)


def _writing_to_run(folder: Path) -> AbstractContextManager[None]:
    return naming_full_disk(folder, "set exp_manager.explicit_log_dir")


def _read(folder: Path) -> dict[bytes, Any]:
    known: dict[bytes, Any] = {}
    for path in sorted(folder.glob("[!.]*.entry")):
        if (rows := read_array(path, discard=True)) is not None:
            known.update(rows.tolist())
    return known
