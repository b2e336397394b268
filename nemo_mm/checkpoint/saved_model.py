"""A model to use or export: a run, one of its checkpoints, or whatever a run can start from."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nemo_mm import __version__
from nemo_mm.checkpoint import nemo
from nemo_mm.checkpoint.adapter_inputs import warn_of_other_inputs
from nemo_mm.checkpoint.base_weights import BaseWeights
from nemo_mm.checkpoint.manifest import (
    FORMAT,
    Checkpoint,
    checkpoint_folders,
    export_manifest,
    find_checkpoint,
    is_checkpoint,
    is_run,
    run_of,
    stored_spec,
)
from nemo_mm.checkpoint.peft import base_model_of
from nemo_mm.checkpoint.ranking import Ranking, announce, choose_checkpoint
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config import Config, load_config
from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.config.typed import build
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.templates import Template
from nemo_mm.data.text.tokenizer_files import from_folder
from nemo_mm.errors import ConfigError, DamagedError, WeightsError
from nemo_mm.models.family import PLAIN, family_of
from nemo_mm.models.processing import build_processor
from nemo_mm.utils.files import cache_folder
from nemo_mm.utils.hub import locate
from nemo_mm.utils.patching import Patches
from nemo_mm.utils.plugins import full_name, import_plugin, load_plugins, plugin_exists

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    config: Config
    processor: Processor
    vocabulary: Vocabulary
    weights: WeightLoader
    checkpoint: Checkpoint | None

    @classmethod
    def open(
        cls, location: str | Path, overrides: Sequence[str] = (), choice: str | int | None = None
    ) -> "SavedModel":
        """`choice` is `best`, `last` or a step. If it is given, the log tells what was chosen."""
        if choice is None:
            saved = find_checkpoint(location) if is_run(location) else None
        else:
            saved = _chosen_checkpoint(location, overrides, choice)
        base = _for_one_process(saved.config) if saved else _starting_from(str(location))
        config = load_config(overrides, base=base)
        if saved and config.model.peft.quantization_bit != base.model.peft.quantization_bit:
            raise ConfigError(
                f"model.peft.quantization_bit is fixed for the run {location}. To put its adapters "
                f"on another base, name that model and set model.peft.restore_from_path={location}."
            )
        if saved and config.model.data.plugins == base.model.data.plugins:
            config.model.data.plugins = _stored_plugins(saved)
        load_plugins(config.model.data.plugins)
        is_adapter = not saved and config.model.peft.restore_from_path == str(location)
        return cls.of(config, saved, _processor_of_adapter(config) if is_adapter else None)

    @classmethod
    def of(
        cls, config: Config, saved: Checkpoint | None = None, processor: Processor | None = None
    ) -> "SavedModel":
        """Open a checkpoint, or without one the model that these settings would start from."""
        if saved:
            processor = processor_of(saved, config)
            vocabulary = saved.vocabulary
        else:
            if processor is None:
                processor = build_processor(config.model, resolve_model(config.model))
                warn_of_other_inputs(processor)
            vocabulary = replace(processor.vocabulary(config.model), trained_ids=())
        cache = cache_folder(config.model.data.cache_dir)
        return cls(
            config,
            processor,
            vocabulary,
            WeightLoader(processor.spec, config.model, cache, saved),
            saved,
        )

    def before_training(self) -> "SavedModel":
        """Return the model that the run started from, with the run's processor."""
        if not self.checkpoint:
            raise ConfigError(
                "Only a run or a checkpoint knows the model that it started from. Give a run's "
                "folder, or evaluate the two models one after the other."
            )
        spec, cache = self.processor.spec, cache_folder(self.config.model.data.cache_dir)
        BaseWeights(spec, cache).checked_against(self.checkpoint, "Or leave out --base.")
        return replace(self, weights=WeightLoader(spec, self.config.model, cache), checkpoint=None)


def _chosen_checkpoint(
    location: str | Path, overrides: Sequence[str], choice: str | int
) -> Checkpoint | None:
    path = Path(location).expanduser()
    if choice != "last" and (not is_run(path) or is_checkpoint(path)):
        raise ConfigError(
            f"{location} is no run's folder, so it has no checkpoint {choice} to choose. Give the "
            "folder that holds `checkpoints`, or leave out --checkpoint."
        )
    if not is_run(path):
        return None
    # A damaged last checkpoint must not stand in the way of an earlier one.
    saved = find_checkpoint(path) if choice == "last" else _newest_whole(path)
    ranking = None
    if run := run_of(saved):
        ranking = Ranking(run, load_config(overrides, base=saved.config).exp_manager)
        saved = saved if choice == "last" else choose_checkpoint(path, choice, ranking)
    announce(saved, ranking)
    return saved


def _newest_whole(run: Path) -> Checkpoint:
    for folder in checkpoint_folders(run):
        with suppress(DamagedError):
            return Checkpoint.listed(folder)
    return find_checkpoint(run)  # it says what is wrong


def processor_of(saved: Checkpoint, config: Config) -> Processor:
    """Rebuild the processor from the checkpoint's own copies of the tokenizer and the template."""
    template = Template.from_record(saved.manifest["template"])
    spec = saved.spec
    if config.model.data != saved.config.model.data:  # the user may ask for other tiles or limits
        spec = family_of(spec).configure(spec, config.model.data)
    return build_processor(config.model, spec, from_folder(saved.folder / "tokenizer"), template)


def _processor_of_adapter(config: Config) -> Processor | None:
    """Return the processor that our own adapter export trained with, which is not its base's."""
    files = locate(str(config.model.peft.restore_from_path), "RUN")
    if not (manifest := export_manifest(files)) or not base_model_of(files):
        return None
    with Patches() as patches:  # notes on the base's processor do not hold for the adapter's
        ours = logging.getLogger("nemo_mm")
        patches.callback(ours.setLevel, ours.level)
        ours.setLevel(max(ours.level, logging.WARNING))
        resolved = resolve_model(config.model)
    spec = replace(stored_spec(manifest), origins=resolved.origins, tokenizer=files)
    spec = family_of(spec).configure(spec, config.model.data)
    return build_processor(config.model, spec, template=Template.from_record(manifest["template"]))


def describe_run(config: Config, processor: Processor, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the part of a manifest that is the same for every checkpoint of a run."""
    return {
        "format": FORMAT,
        "version": __version__,
        "plugins": [full_name(plugin) for plugin in config.model.data.plugins or ()],
        "config": asdict(config),
        "architecture": asdict(processor.spec),
        "template": asdict(processor.template),
        "vocabulary": asdict(vocabulary),
    }


def _stored_plugins(saved: Checkpoint) -> list[str] | None:
    """Import the run's plugins, where they were or from here. Most models open without theirs."""
    given, imported = saved.config.model.data.plugins or [], []
    for names in zip(saved.manifest.get("plugins", given), given, strict=True):
        if (name := next(filter(plugin_exists, names), None)) is None:
            log.warning("The run's plugin %s is missing. Going on without it.", names[0])
            continue
        log.info("Importing the run's plugin %s", name)
        try:
            import_plugin(name)
            imported.append(name)
        except ConfigError as error:  # this machine may lack what only the training data needed
            log.warning("%s. Going on without it.", error)
    return imported or None


def _starting_from(location: str) -> Config:
    settings = {}
    if not nemo.is_archive(location):
        try:
            files = locate(location, "RUN")
            manifest = export_manifest(files)
        except WeightsError as error:
            raise WeightsError(f"{location} is no run's folder. {error}") from error
        if manifest:
            settings = manifest["settings"]
            if manifest["template"]["layout"] != "chat":  # which a run would not inherit
                settings["data"]["conv_template"] = manifest["template"]["name"]
        if base := base_model_of(files):
            settings |= {"restore_from_path": base, "peft": {"restore_from_path": location}}
            if manifest and stored_spec(manifest).family == PLAIN:
                settings["route"] = "transformers"
    return build(Config, {"model": {"restore_from_path": location} | settings})


def _for_one_process(config: Config) -> Config:
    """Drop how the run was spread and sped up, which says nothing about this machine."""
    model = replace(
        config.model,
        parallel_layout="manual",
        tensor_model_parallel_size=1,
        context_parallel_size=1,
        pipeline_model_parallel_size=1,
        expert_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
        pipeline_layers=None,
        activations_checkpoint_granularity=None,
        transformer_engine=False,
        fp8=False,
        gradient_accumulation_fusion=False,
        data=replace(config.model.data, cache_dir=None, overwrite_cache=False),
    )
    return replace(config, model=model, trainer=TrainerConfig())
