"""Describe what a run reads beside its settings and weights, and say what of that has changed."""

import inspect
import os
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.checkpoint.reward_models import reward_model_locations
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.dataset import Corpus, Part
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.text.templates import Template
from nemo_mm.errors import DataError, NetworkError
from nemo_mm.rewards.names import reward_modules
from nemo_mm.training.changed_settings import differences
from nemo_mm.training.reward_model import reward_model_source
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import checksum, fingerprint
from nemo_mm.utils.plugins import import_plugin, script_registrations
from nemo_mm.utils.source_code import statements
from nemo_mm.utils.user_modules import user_code

# Opening every media file would delay the start, so a sample of them must do.
_INSPECTED_SAMPLES = 200
_HASHED_FILES = 64
_HASHED_BYTES = 1 << 16  # at each end of a file
_MOST_NAMES = 5


def describe_inputs(setup: TrainSetup) -> dict[str, Any]:
    """Return the entries of a checkpoint's manifest by which a resume tells what has changed."""
    corpus, streams = setup.data.corpus, setup.config.model.data.streaming
    data = {
        "files": corpus.files(),
        "training_samples": setup.order.epoch_size,
        "tokens": 0 if streams else int(corpus.lengths.sum(dtype="int64")),
        "tolerated": setup.data.was_tolerated,
    }
    media: dict[str, str] = {}
    with suppress(NetworkError):  # the step that needs the file reports it, after a save
        media.update(islice(_media_checksums(corpus), _HASHED_FILES))
    inputs = {"data": data, "media": media, "code": _code_digests(setup.config.model)}
    return inputs | ({"reward_models": known} if (known := _reward_models(setup)) else {})


def data_changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Compare the data files and the media of two descriptions, by their content."""
    old, new = ({digest: name for name, digest, _ in of["data"]["files"]} for of in (before, now))
    names = set(new.values())
    if added := [name for digest, name in new.items() if digest not in old]:
        yield f"the data in {_listed(added)} is new or changed"
    if gone := [name for digest, name in old.items() if digest not in new and name not in names]:
        yield f"the data in {_listed(gone)} is gone"
    if old.keys() == new.keys() and list(old) != list(new):
        yield "the data files come in another order"
    known = before.get("media", {})
    if edited := [key for key, value in now["media"].items() if known.get(key, value) != value]:
        yield f"media such as {_listed([key.partition(' ')[2] for key in edited])} have changed"


def size_changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Compare how many samples and tokens the data gives."""
    names = ("training_samples", "tokens")
    old, new = ({name: of["data"][name] for name in names} for of in (before, now))
    return differences(old, new, "data.")


def code_changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    known = before.get("code", {})
    for name, digest in now["code"].items():
        if known.get(name, digest) != digest:
            yield f"the code of {name} has changed"
    known = before.get("reward_models", {})
    for name, identity in now.get("reward_models", {}).items():
        if known.get(name, identity) != identity:
            yield f"the reward model {name} has other weights"


def template_changes(saved: Checkpoint, now: Template) -> Iterator[str]:
    before = Template.from_record(saved.manifest["template"])
    # Older versions stored fewer fields, and a Jinja template as patterns. Only names tell there.
    is_comparable = type(before) is type(now) and not saved.reads_fewer_fields
    if is_comparable and replace(before, name="") == replace(now, name=""):
        return
    if before.name != now.name:
        yield f"the template was {before.name} and is {now.name} (model.data.conv_template)"
    elif is_comparable:
        yield f"the text of the template {now.name} has changed (model.data.conv_template)"


def corrected_readings(corpus: Corpus) -> Iterator[str]:
    """Say what is read otherwise than by the versions that wrote formats 1 and 2."""
    for name, count in corpus.counts("extra_fields").items():
        yield f"the data's field {name} is now read ({counted(count, 'record')})"
    for text, count in corpus.counts("corrections").items():
        yield f"in the data, now {text} ({counted(count, 'time')})"
    for part, item in _some_media(corpus, _INSPECTED_SAMPLES):
        if part.library.colour_was_corrected(item):
            yield f"the colours of media in {part.name} now follow their profile or bit depth"
            return


def _some_media(corpus: Corpus, samples: int) -> Iterator[tuple[Part, MediaItem]]:
    """Yield the media of at most this many samples, spread evenly over the corpus."""
    with_media = np.flatnonzero(corpus.frames)
    for number in with_media[:: len(with_media) // samples + 1]:
        part, local = corpus.locate(int(number))
        yield from ((part, item) for sample in part.samples(local) for item in sample.media)


def _media_checksums(corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Hash some media files. Media that lie within a data file count towards its own digest."""
    for part, item in _some_media(corpus, _HASHED_FILES):
        store = part.library.stores["video" if item.is_soundtrack else item.kind]
        with suppress(DataError, OSError):  # the step that needs the file reports it
            name = next(iter(store.frames_of(item.source)), item.source)
            if isinstance(name, str):
                with store.open(name) as file:
                    head, size = file.read(_HASHED_BYTES), file.seek(0, os.SEEK_END)
                    file.seek(max(size - _HASHED_BYTES, 0))
                    ends = b"%d %b %b" % (size, head, file.read())
                yield f"{part.digest[:8]} {name}", checksum(ends)


def _reward_models(setup: TrainSetup) -> dict[str, str]:
    """Identify each reward model. One that cannot serve is thus refused before any is built."""
    locations = reward_model_locations(setup.config.model)
    return {one: reward_model_source(setup, one).identity() for one in locations}


def _code_digests(model: ModelConfig) -> dict[str, str]:
    """Hash each plugin with the user's modules that it imports, and what a script registers.

    Of a script only those definitions count, since its other lines hold the settings.
    """
    digests, hook = {}, (model.data.pre_tokenization_hook or "").rpartition(":")[0]
    rewards = reward_modules(model.grpo) if model.reads_prompts else []
    for name in filter(None, [*(model.data.plugins or ()), hook, *rewards]):
        files = user_code(import_plugin(name)).files.values()
        digests[os.path.normpath(name)] = fingerprint(sorted(_digest(text) for _, text in files))
    for kind, name, value in script_registrations:
        # A notebook's classes have no source, nor have those that were sent to a rank.
        with suppress(OSError, TypeError):
            if kind != "callback":
                source = textwrap.dedent(inspect.getsource(value))
                digests[f"the {kind} {name}"] = _digest(source.encode())
    return digests


def _digest(source: bytes) -> str:
    """Hash code without its comments. That of a lambda may be no whole statement."""
    with suppress(SyntaxError, ValueError):
        return fingerprint([statement.digest for statement in statements(source)])
    return checksum(source)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
