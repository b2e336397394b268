"""Identify the weights that a run began with, so that it never goes on in the name of others."""

import logging
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from nemo_mm.checkpoint.manifest import Checkpoint, checkpoint_folders
from nemo_mm.checkpoint.weights import READERS, reference_name
from nemo_mm.config.model_spec import ModelSpec, WeightSource
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.utils.files import fingerprint

log = logging.getLogger(__name__)

Identity = dict[str, Any]
"""A weight source's `digest`, and a run's `lineage`. It is empty if neither is known."""

_TITLES = {
    "llm": "language model",
    "tower": "vision tower",
    "audio_tower": "audio encoder",
    "audio_projector": "audio projector",
}


class OtherWeightsError(WeightsError, ConfigError):
    """The settings name other weights than those that the run began with."""


class BaseWeights:
    """Identities go by content, so files may move. Each source is looked at once."""

    def __init__(self, spec: ModelSpec, cache: Path) -> None:
        self._spec, self._cache = spec, cache
        self._known: dict[object, Identity] = {}

    def identities(self) -> dict[str, list[Identity]]:
        """Return those of each part's weight sources, for a run that begins."""
        spec = self._spec
        return {part: list(map(self._identify, _sources(spec, part))) for part in spec.parts()}

    def checked_against(self, saved: Checkpoint, way_out: str) -> dict[str, list[Identity]]:
        """Return the identities for a run that resumes. Refuse if any is not the checkpoint's."""
        identities: dict[str, list[Identity]] = {}
        saved_spec = saved.spec
        for part in self._spec.parts():
            pairs = zip_longest(_sources(saved_spec, part), _sources(self._spec, part))
            identities[part] = []
            for at, (old, new) in enumerate(pairs):
                identity = self._common(old, new, _recorded(saved, old, part, at)) if old else None
                if identity is None:
                    raise OtherWeightsError(f"{_mismatch(saved, part, old, new)} {way_out}")
                identities[part].append(identity)
        return identities

    def _common(
        self, old: WeightSource, new: WeightSource | None, recorded: Identity
    ) -> Identity | None:
        """Return what identifies both sources, or None if they differ.

        A source that is gone is no difference: the checkpoint may hold all that it gave.
        """
        if new is None:
            return None
        has_moved = old.source != new.source
        if not has_moved and new.source.revision:  # a revision on the hub never changes
            return recorded
        before, now = recorded or self._identify(old), self._identify(new)
        if before and now:
            return now if now["digest"] == before["digest"] else None
        if has_moved:
            log.info("%s is gone, so %s is taken for the same.", old.source.name, new.source.name)
        return None if _is_another_run(new, before) else before or now

    def _identify(self, origin: WeightSource) -> Identity:
        key = (origin.kind, source := origin.source)
        if key not in self._known:
            self._known[key] = {}
            with suppress(WeightsError):  # if the weights are needed, loading them says so
                if origin.is_persistent:
                    files = source.weight_files(READERS[origin.kind].file_patterns)
                    self._known[key] = {"digest": source.digest(files, self._cache)}
                else:
                    manifest = Checkpoint.open(Path(source.name)).manifest
                    lineage = manifest.get("lineage")
                    self._known[key] = {"digest": fingerprint(manifest), "lineage": lineage}
        return self._known[key]


def _sources(spec: ModelSpec, part: str) -> list[WeightSource]:
    """Return a part's weight sources, up to a run. Its manifest stands for all that it built on."""
    sources = [origin for origin in spec.origins if part in origin.parts]
    kinds = [origin.kind for origin in sources]
    return sources[: kinds.index("run") + 1] if "run" in kinds else sources


def _recorded(saved: Checkpoint, origin: WeightSource, part: str, at: int) -> Identity:
    if "base_weights" in saved.manifest:
        return saved.manifest["base_weights"][part][at]
    # Older checkpoints know only the sources of their frozen parts.
    digest = saved.manifest["referred"].get(reference_name(origin, part))
    return {"digest": digest} if digest else {}


def _is_another_run(origin: WeightSource, recorded: Identity) -> bool:
    """Tell a run that was replaced from one that has gone on, and pruned that checkpoint."""
    if recorded.get("lineage"):
        for folder in checkpoint_folders(Path(origin.source.name).parent.parent):
            with suppress(WeightsError):
                return Checkpoint.open(folder).manifest.get("lineage") != recorded["lineage"]
    return False


def _mismatch(
    saved: Checkpoint, part: str, old: WeightSource | None, new: WeightSource | None
) -> str:
    then, now = (f"from {one.source.name}" if one else "drawn at random" for one in (old, new))
    if then == now:
        remedy = "Those files have been replaced; put the originals back."
    else:
        remedy = f"It began with weights {then}; keep the settings that it had."
    return (
        f"The weights of the {_TITLES.get(part, part)} {now} are not those that {saved.folder} "
        f"was trained with. {remedy}"
    )
