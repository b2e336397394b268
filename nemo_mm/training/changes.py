"""Compare a job with the one that saved a checkpoint: refuse another model, and name the rest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from nemo_mm.checkpoint.base_weights import OtherWeightsError
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.checkpoint.saved_model import processor_of
from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.schema import Config
from nemo_mm.config.typed import all_keys
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.objectives.base import OBJECTIVES, Objective, make_objective
from nemo_mm.training import inputs
from nemo_mm.training.changed_settings import LENGTH, differences, layout_changes, setting_changes
from nemo_mm.training.lr_scheduler import Schedule
from nemo_mm.training.reference import reference_identities
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.summary import layout_dependence
from nemo_mm.utils.files import fingerprint

FRESH_START = "To start afresh, choose another exp_manager.name or exp_manager.explicit_log_dir."
_USUAL_FPS = 2.0


class Changes(NamedTuple):
    of_the_task: list[str]
    """What the user has changed. A finished run does not pass for one that had these changes."""
    of_the_means: list[str]
    """What the machine, the layout or this version of nemo_mm does otherwise."""


def check_same_model(saved: Checkpoint, setup: TrainSetup) -> None:
    before = _model_identity(saved.config, saved.spec, saved.vocabulary)
    now = _model_identity(setup.config, setup.spec, setup.vocabulary)
    before["tokenizer"], now["tokenizer"] = (
        fingerprint(processor.tokenizer.pretrained.get_vocab())[:8]
        for processor in (processor_of(saved, saved.config), setup.processor)
    )
    if refused := list(differences(before, now)):
        raise ConfigError(
            f"{saved.folder} belongs to another model or objective: {'; '.join(refused)}. "
            f"{FRESH_START}"
        )


def check_same_reference(saved: Checkpoint, setup: TrainSetup) -> None:
    """Refuse another reference model, even if stored scores or weights would hide the change."""
    now, before = setup.objective.reference, None
    if not now or not (recorded := saved.manifest["objective"].get("reference")):
        return
    with suppress(ConfigError):  # a plugin's options may have been renamed
        before = make_objective(saved.config.model).reference
    is_named_alike = before and (before.model, before.adapter) == (now.model, now.adapter)
    if is_named_alike and not now.model and now.adapter in (None, "default"):
        return  # it is the policy's own start, which has been compared
    try:
        identities = reference_identities(setup, now)
    except WeightsError:
        if is_named_alike:  # its files are gone, and the stored scores may do
            return
        raise
    if recorded not in identities:
        raise OtherWeightsError(
            f"The reference model is not the one that this run began with: see {saved.folder}. "
            f"Put back its weights, and keep {now.key}.ref_model and ref_adapter_name as they "
            f"were. {FRESH_START}"
        )


def changes_since(
    saved: Checkpoint, setup: TrainSetup, described: dict[str, Any], dtype: torch.dtype
) -> Changes:
    """List all that can alter the result. `described` is this job's `describe_inputs`."""
    before, now, manifest = saved.config, setup.config, saved.manifest
    data = list(inputs.data_changes(manifest, described))
    skipped = set(_keys_without_effect(before, manifest["data"]["training_samples"], setup))
    task = [
        *setting_changes(before, now, skipped, data_is_same=not data),
        *data,
        *inputs.template_changes(saved, setup.processor.template),
        *inputs.code_changes(manifest, described),
    ]
    # Rounding is left out, since it would make every layout differ from every other.
    means = list(layout_changes(before, now)) if layout_dependence(setup, torch.float32) else []
    if saved.reads_fewer_fields:
        means += inputs.corrected_readings(setup.data.corpus)
    (means if saved.reads_fewer_fields else task).extend(inputs.size_changes(manifest, described))
    if (was := manifest["precision"]) != (precision := str(dtype).removeprefix("torch.")):
        is_chosen = before.trainer.precision != now.trainer.precision
        (task if is_chosen else means).append(f"trainer.precision was {was} and is {precision}")
    return Changes(task, means)


def _keys_without_effect(before: Config, epoch_size: int, setup: TrainSetup) -> Iterator[str]:
    """Yield the keys that count in other runs, but make no difference between these two jobs."""
    if Schedule.of(before, epoch_size).steps == setup.schedule.steps:
        yield from LENGTH
    in_use = (setup.objective.options_key, Objective.options_key)
    unused = {f"model.{kind.options_key}." for kind in OBJECTIVES.values()}
    unused -= {f"model.{name}." for name in in_use}
    yield from (key for key in all_keys(Config) if key.startswith(tuple(unused)))
    rates = {config.model.data.video_fps for config in (before, setup.config)}
    if rates == {"auto", _USUAL_FPS} and not setup.spec.published:
        yield "model.data.video_fps"


def _model_identity(config: Config, spec: ModelSpec, vocabulary: Vocabulary) -> dict[str, Any]:
    # A weight source may move; its content is compared by itself.
    specs = asdict(spec.without_sources())
    # The processor's settings only change the data, which is compared by itself too.
    specs["published"] = spec.published and fingerprint(spec.published.config)[:8]
    specs["decoder"] |= {"max_positions": None}
    specs["tower"] = specs["tower"] and specs["tower"] | {"aspect": None}
    return specs | {
        "vocabulary": asdict(vocabulary) | {"multiple": None},
        "model.objective": config.model.objective,
        "what trains": ", ".join(sorted(spec.trained_parts(config.model))),
    }
