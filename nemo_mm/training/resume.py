"""Choose the checkpoint to resume from, and say how this job differs from the one that saved it."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from nemo_mm.checkpoint.manifest import Checkpoint, find_checkpoint
from nemo_mm.checkpoint.saved_model import processor_of
from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.schema import Config
from nemo_mm.data.dataset import Corpus
from nemo_mm.errors import ConfigError
from nemo_mm.objectives.base import Objective
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.files import fingerprint

log = logging.getLogger(__name__)
_FRESH_START = "To start afresh, choose another folder with exp_manager.explicit_log_dir."
_INSPECTED_SAMPLES = 200
# Settings that change what later steps do, and so are worth a warning.
_NOTED = (
    "model.seed model.global_batch_size model.encoder_seq_length model.optim.lr model.optim.sched "
    "model.data.concat_sampling_probabilities model.data.dataloader_type trainer.max_steps "
    "trainer.max_epochs model.data.image_aspect_ratio"
)


def choose_checkpoint(config: Config, newest: Checkpoint | None) -> Checkpoint | None:
    """Choose between `newest`, the run's own newest sound checkpoint, and one that is named."""
    manager, run = config.exp_manager, config.exp_manager.run_folder
    if newest and not manager.resume_if_exists:
        raise ConfigError(
            f"{run} holds a run, and exp_manager.resume_if_exists is false. {_FRESH_START}"
        )
    if manager.resume_from_checkpoint:
        named = find_checkpoint(manager.resume_from_checkpoint)
        if newest is None or newest.folder.samefile(named.folder):
            return named
        # A requeued job has the same command line, and must not go back to its start.
        if newest.config.exp_manager.resume_from_checkpoint != manager.resume_from_checkpoint:
            raise ConfigError(
                f"exp_manager.resume_from_checkpoint names {named.folder}, but {run} has gone its "
                f"own way up to step {newest.step}. Choose another exp_manager.explicit_log_dir."
            )
    if newest is None and not manager.resume_ignore_no_checkpoint:
        raise ConfigError(
            f"{run} holds no checkpoint, and exp_manager.resume_ignore_no_checkpoint is false."
        )
    return newest


def data_identity(setup: TrainSetup) -> dict[str, Any]:
    """Describe the data for a checkpoint, so that a resume can tell what has changed."""
    corpus = setup.data.corpus
    return {
        "files": [[part.name, part.digest, len(part)] for part in corpus.parts],
        "training_samples": setup.order.epoch_size,
        "tokens": int(corpus.lengths.sum(dtype="int64")),
        "tolerated": setup.data.was_tolerated,
    }


def compare_with(saved: Checkpoint, setup: TrainSetup) -> None:
    """Refuse to resume with another model or objective. Other changes only get a warning."""
    before = _model_identity(saved.config, saved.spec, saved.vocabulary)
    now = _model_identity(setup.config, setup.spec, setup.vocabulary)
    before["tokenizer"], now["tokenizer"] = (
        fingerprint(processor.tokenizer.pretrained.get_vocab())[:8]
        for processor in (processor_of(saved, saved.config), setup.processor)
    )
    if refused := list(_differences(before, now)):
        raise ConfigError(
            f"{saved.folder} belongs to another model or objective: {'; '.join(refused)}. "
            f"{_FRESH_START}"
        )
    was, is_now = (_noted(config, setup.objective) for config in (saved.config, setup.config))
    changes = [
        *_differences(was, is_now),
        *_data_changes(saved, setup),
        *(_corrected_readings(setup.data.corpus) if saved.reads_fewer_fields else ()),
    ]
    if changes:
        log.warning("Changed since step %d: %s.", saved.step, "; ".join(changes))


def _model_identity(config: Config, spec: ModelSpec, vocabulary: Vocabulary) -> dict[str, Any]:
    # A weight source may move; the hash of its weights is checked when they are read.
    specs = asdict(spec.without_sources())
    # The processor's settings only change the data, which is compared by itself.
    specs["published"] = spec.published and fingerprint(spec.published.config)[:8]
    specs["decoder"] |= {"max_positions": None}
    specs["tower"] = specs["tower"] and specs["tower"] | {"aspect": None}
    return specs | {
        "vocabulary": asdict(vocabulary) | {"multiple": None},
        "model.objective": config.model.objective,
        "what trains": ", ".join(sorted(spec.trained_parts(config.model))),
    }


def _noted(config: Config, objective: Objective) -> dict[str, Any]:
    options = f"model.{objective.options_key}"
    values: dict[str, Any] = dict.fromkeys([*_NOTED.split(), options], asdict(config))
    for key in values:
        for name in key.split("."):
            values[key] = values[key][name]
    return values


def _data_changes(saved: Checkpoint, setup: TrainSetup) -> Iterator[str]:
    before, now = dict(saved.manifest["data"]), data_identity(setup)
    files_before, files_now = before.pop("files"), now.pop("files")
    del now["tolerated"]
    for verb, these, others in (
        ("is new or changed", files_now, files_before),
        ("is gone", files_before, files_now),
    ):
        for name, digest, _ in these:
            was_edited = verb == "is gone" and any(name == other[0] for other in others)
            if not was_edited and all(digest != other[1] for other in others):
                yield f"the data in {name} {verb}"
    yield from _differences({"data": before}, {"data": now})
    yield from _differences(
        {"template": saved.manifest["template"]["name"]},
        {"template": setup.processor.template.name},
    )


def _corrected_readings(corpus: Corpus) -> Iterator[str]:
    for name, count in corpus.counts("extra_fields").items():
        yield f"the data's field {name} is now read ({count:,} record(s))"
    for text, count in corpus.counts("corrections").items():
        yield f"in the data, now {text} ({count:,} time(s))"
    # Opening every file would delay the start, so a sample must do.
    with_media = np.flatnonzero(corpus.frames)
    for item in with_media[:: len(with_media) // _INSPECTED_SAMPLES + 1]:
        part, local = corpus.locate(int(item))
        media = (media_item for sample in part.samples(local) for media_item in sample.media)
        if any(map(part.library.colour_was_corrected, media)):
            yield f"the colours of media in {part.name} now follow their profile or bit depth"
            return


def _differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in now.items():
        old = before.get(name)
        if isinstance(value, dict) and isinstance(old, dict):
            yield from _differences(old, value, f"{prefix}{name}.")
        elif value != old:
            yield f"{prefix}{name} was {old} and is {value}"
