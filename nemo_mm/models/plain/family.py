"""The family of every model of transformers that no other family describes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, ImageTokens, ModelSpec, ProjectorSpec
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.templates import Template
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.models.family import PLAIN, LanguageFamily
from nemo_mm.models.plain import module, settings, sizes
from nemo_mm.models.plain.media import PlainMedia
from nemo_mm.models.plain.text import BARE, PlainProcessor, Seq2SeqProcessor
from nemo_mm.models.published.family import PublishedFamily
from nemo_mm.models.published.settings import published_of, read_published, with_settings
from nemo_mm.models.weight_map import RowMapping, WeightMap, whole_tensor
from nemo_mm.utils.hub import ModelFiles

_LAYER = re.compile(r".*?\.\d+\.")


class PlainFamily(PublishedFamily, LanguageFamily):
    def from_files(self, files: ModelFiles) -> ModelSpec:
        """Describe any model, or refuse it with the reason."""
        from transformers import GenerationConfig

        values = files.model_config()
        config = _checked_config(values, files.name)
        try:
            skeleton = module.skeleton_from(values)
        except Exception as error:  # a constructor may lack a library, or dislike a value
            raise ConfigError(f"Cannot use {files.name}: {first_line(error)}.") from error
        model, has_media = skeleton.model, skeleton.has_encoders
        if not model.can_generate() or model.get_output_embeddings() is None:
            raise _unsupported(files.name, config.model_type, "it has no head that predicts tokens")
        published = read_published(files, has_processor=has_media)
        generation = (
            published.generation or GenerationConfig.from_model_config(config).to_diff_dict()
        )
        is_seq2seq = config.is_encoder_decoder
        return ModelSpec(
            family=PLAIN,
            decoder=sizes.decoder_sizes(model),
            tower=sizes.tower_sizes(config) if has_media else None,
            projector=ProjectorSpec(linear_layers=2),
            marks=ImageTokens(patch="", start=[], end=[], keeps_ends=False),
            published=replace(published, generation=generation),
            extra={"decoder_start": _decoder_start(model, generation)} if is_seq2seq else {},
        )

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        processor = published_of(spec).processor
        if spec.audio or (spec.tower and not processor):
            raise settings.refusal(
                "Another encoder",
                _title(spec),
                "has no place for it",
                "Remove it from model.mm_cfg",
            )
        if spec.scores and _is_seq2seq(spec):
            raise settings.refusal(
                "A reward head", _title(spec), "is an encoder-decoder", "Choose a causal model"
            )
        splits: Any = data.do_image_splitting
        if splits == "auto" or "do_image_splitting" in processor.get("image_processor", {}):
            chosen = None if splits == "auto" else splits
            spec = with_settings(spec, "image_processor", do_image_splitting=chosen)
            data = replace(data, do_image_splitting=None)
        return super().configure(spec, data)

    def fit_settings(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        model = settings.fit_settings(model, _title(spec), _is_seq2seq(spec))
        limit = spec.decoder.max_positions or model.encoder_seq_length
        return replace(model, encoder_seq_length=min(model.encoder_seq_length, limit))

    def notices(self, model: ModelConfig, spec: ModelSpec) -> Iterator[str]:
        config = module.skeleton_of(spec).model.config
        yield f"transformers' own {_title(spec)}, without packing or dropout"
        if (limit := spec.decoder.max_positions) == model.encoder_seq_length:
            yield f"samples are cut to the model's {limit:,} positions"
        if sizes.has_experts(config):
            yield "no balancing loss acts on the experts, whatever model.moe_aux_loss_coeff is"

    def default_template(self, spec: ModelSpec, tokenizer: Any) -> Template | None:
        return BARE if _is_seq2seq(spec) else super().default_template(spec, tokenizer)

    def processor_class(self, spec: ModelSpec) -> type[Processor]:
        return Seq2SeqProcessor if _is_seq2seq(spec) else PlainProcessor

    def media_processor(self, spec: ModelSpec, data: DataConfig) -> MediaProcessor:
        return PlainMedia(spec, data) if spec.tower else MediaProcessor()

    def own_weights(self, spec: ModelSpec, vocabulary_size: int) -> dict[str, Shape] | None:
        skeleton, shapes = module.skeleton_of(spec, vocabulary_size), {}
        for name, tensor in module.stored_tensors(skeleton.model):
            shapes[key := skeleton.key(name)] = module.shape_of(tensor)
            layer = key.removesuffix(".weight")
            if spec.lora and layer in spec.lora.others:
                outputs, inputs = shapes[key][:: -1 if self.is_transposed(spec, layer) else 1]
                shapes[f"{layer}.lora.down"] = (spec.lora.rank, inputs)
                shapes[f"{layer}.lora.up"] = (outputs, spec.lora.rank)
        if spec.scores:
            shapes["head.weight"] = (
                spec.scores,
                skeleton.model.get_output_embeddings().in_features,
            )
        return shapes

    def linear_layers(self, spec: ModelSpec) -> list[str]:
        return list(module.adaptable_layers(module.skeleton_of(spec)))

    def is_transposed(self, spec: ModelSpec, layer: str) -> bool:
        model = module.skeleton_of(spec).model
        return module.is_transposed(model.get_submodule(module.own_name(layer)))

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        parts = dict.fromkeys(("tower.", "projector.", "llm."), "")
        return WeightMap(files=parts | {"head.": "nemo_mm_score."})

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        return whole_tensor(key, rows)

    def as_stored(
        self, spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """Convert as `save_pretrained` does, but hold only one layer's tensors at a time."""
        from transformers.core_model_loading import revert_weight_conversion

        model = module.skeleton_of(spec).model
        shapes = {name: tensor.shape for name, tensor in module.stored_tensors(model)}
        for _, layer in groupby(tensors, lambda named: _LAYER.findall(named[0])[:1]):
            shaped = {
                name: tensor.reshape(shapes.get(name, tensor.shape)) for name, tensor in layer
            }
            for name, tensor in revert_weight_conversion(model, shaped).items():
                # Files take no views of one tensor, which is what split experts are.
                yield name, tensor.clone(memory_format=torch.contiguous_format)

    def loader_class(self, spec: ModelSpec) -> str:
        return str(module.auto_class_of(module.skeleton_of(spec).model.config))


def _title(spec: ModelSpec) -> str:
    return type(module.skeleton_of(spec).model).__name__


def _is_seq2seq(spec: ModelSpec) -> bool:
    return "decoder_start" in spec.extra


def _checked_config(values: dict[str, Any], origin: str) -> Any:
    from transformers import CONFIG_MAPPING

    if (name := str(values.get("model_type"))) not in CONFIG_MAPPING:
        cause = (
            "it needs remote code, which is never run"
            if "auto_map" in values
            else "the installed transformers does not know it"
        )
        raise _unsupported(origin, name, cause)
    config = module.config_from(values, origin)
    if module.auto_class_of(config) is None:
        cause = (
            "it is an encoder-decoder whose encoder does not read text alone"
            if config.is_encoder_decoder
            else "transformers has no class in which it generates text"
        )
        raise _unsupported(origin, name, cause)
    return config


def _unsupported(origin: str, name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{origin} has the architecture {name!r}, which is not supported: {cause}. Choose a causal "
        "model, with or without images, or an encoder-decoder for text. A plugin can add a family."
    )


def _decoder_start(model: Any, generation: dict[str, Any]) -> int:
    """Return the token that opens the decoder's input, checked against the model's own shift."""
    start = getattr(model.config, "decoder_start_token_id", None)
    start = generation.get("decoder_start_token_id") if start is None else start
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        first, *rest = shift(labels=torch.tensor([[7, 8, 9]]))[0].tolist()
        start = first if rest == [7, 8] and first != 9 else None
    if start is None:
        raise ConfigError(
            f"{type(model).__name__} is not supported: its decoder does not start from one fixed "
            "token, decoder_start_token_id. Choose another model."
        )
    return int(start)
