"""A model to use or export: a run, one of its checkpoints, or whatever a run can start from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nemo_mm import __version__
from nemo_mm.config import Config, load_config, nemo_files
from nemo_mm.config.assembled import export_manifest
from nemo_mm.config.checkpoint import FORMAT, Checkpoint, find_checkpoint, is_run
from nemo_mm.config.describe import describe_model
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.config.typed import build
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.templates import Template
from nemo_mm.data.text.tokenizer_files import from_folder
from nemo_mm.errors import WeightsError
from nemo_mm.files import cache_folder
from nemo_mm.hub import locate
from nemo_mm.weights.origins import Weights


@dataclass(frozen=True)
class SavedModel:
    config: Config
    processor: Processor
    vocabulary: Vocabulary
    weights: Weights
    checkpoint: Checkpoint | None

    @classmethod
    def open(cls, location: str | Path, overrides: Sequence[str] = ()) -> "SavedModel":
        saved = find_checkpoint(location) if is_run(location) else None
        base = _for_one_process(saved.config) if saved else _starting_from(str(location))
        config = load_config(overrides, base=base)
        return cls.of(config, saved)

    @classmethod
    def of(cls, config: Config, saved: Checkpoint | None = None) -> "SavedModel":
        """Without a checkpoint, the model that these settings would start from."""
        if saved:
            processor = processor_of(saved, config)
            vocabulary = saved.vocabulary
        else:
            processor = Processor.from_config(config.model, describe_model(config.model))
            vocabulary = replace(processor.vocabulary(config.model), trained_ids=())
        cache = cache_folder(config.model.data.cache_dir)
        return cls(
            config,
            processor,
            vocabulary,
            Weights(processor.architecture, config.model, cache, saved),
            saved,
        )


def processor_of(saved: Checkpoint, config: Config) -> Processor:
    """As in training, without the user's plugins or the original tokenizer."""
    template = Template.from_record(saved.manifest["template"])
    return Processor(
        config.model, saved.architecture, from_folder(saved.folder / "tokenizer"), template
    )


def describe_run(config: Config, processor: Processor, vocabulary: Vocabulary) -> dict[str, Any]:
    """The part of a manifest that is the same for every checkpoint of a run."""
    return {
        "format": FORMAT,
        "version": __version__,
        "config": asdict(config),
        "architecture": asdict(processor.architecture),
        "template": asdict(processor.template),
        "vocabulary": asdict(vocabulary),
    }


def _starting_from(location: str) -> Config:
    settings = {}
    if not nemo_files.is_archive(location):
        try:
            manifest = export_manifest(locate(location, "RUN"))
        except WeightsError as error:
            raise WeightsError(f"{location} is no run's folder. {error}") from error
        if manifest:
            settings = manifest["settings"]
            if manifest["template"]["layout"] != "chat":  # which a run would not inherit
                settings["data"]["conv_template"] = manifest["template"]["name"]
    return build(Config, {"model": settings | {"restore_from_path": location}})


def _for_one_process(config: Config) -> Config:
    """How the run was spread and sped up says nothing about this machine."""
    model = replace(
        config.model,
        parallel_layout="manual",
        tensor_model_parallel_size=1,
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
