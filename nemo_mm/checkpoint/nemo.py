"""Read how a `.nemo` archive describes its model. `model_config.yaml` is NeVA's `model` tree."""

from dataclasses import fields, replace
from pathlib import Path

import yaml

from nemo_mm.checkpoint import nemo_unpacking
from nemo_mm.config import foreign_keys
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, LoraSpec, ModelSpec, WeightSource
from nemo_mm.config.typed import all_keys, build, flatten, nest
from nemo_mm.errors import ConfigError, WeightsError, first_line
from nemo_mm.models.decoder_settings import resolve_decoder
from nemo_mm.models.lora_targets import resolve_lora
from nemo_mm.utils.files import cache_folder
from nemo_mm.utils.hub import ModelFiles, locate, locate_file

_DECODER_KEYS = (*(option.name for option in fields(DecoderSpec)), "seq_len_interpolation_factor")
_READ = (
    *_DECODER_KEYS,
    "encoder_seq_length",
    "override_vocab_size",
    "mm_cfg.",
    "tokenizer.",
    "peft.",
)
_READ_DATA = ("data.conv_template", "data.image_aspect_ratio", "data.num_time_tokens")
# These change what the weights compute, and so must have the one value that we support.
_FIXED = (
    *("position_embedding_type", "transformer_block_type", "attention_type", "headscale"),
    *("normalize_attention_scores", "openai_gelu", "peft.lora_tuning.weight_tying"),
)


def is_archive(location: str) -> bool:
    return location.lower().endswith(".nemo")


class Archive:
    def __init__(self, location: str, key: str, model: ModelConfig) -> None:
        """Open the archive. `model` has the user's settings, and `self.settings` the archive's."""
        self.source, self._user = locate_file(location, key), model
        path, cache = Path(self.source.name), cache_folder(model.data.cache_dir)
        self._folder = nemo_unpacking.unpack_description(path, cache)
        try:
            self.settings = _read_settings(self._folder / nemo_unpacking.CONFIG)
        except (ConfigError, yaml.YAMLError, UnicodeError, AttributeError) as error:
            raise WeightsError(
                f"Cannot use the configuration in {path}: {first_line(error)}"
            ) from error

    def origin(self, parts: list[str]) -> WeightSource:
        return WeightSource(kind="nemo", source=self.source, parts=parts)

    def decoder(self) -> DecoderSpec:
        decoder = resolve_decoder(self.settings, None, self.source.name)
        return replace(decoder, vocab_size=self.settings.override_vocab_size or self._token_count())

    def lora(self, decoder: DecoderSpec) -> LoraSpec | None:
        peft = self.settings.peft
        return (
            resolve_lora(peft.lora_tuning, ModelSpec(decoder=decoder)) if peft.peft_scheme else None
        )

    def tokenizer(self) -> ModelFiles:
        """Locate the tokenizer: the user's if one is named, else the archive's.

        The user's wins because paths in an archive are often those of another machine.
        """
        for settings in (self._user.tokenizer, self.settings.tokenizer):
            name = settings.model or settings.type or ""
            if name.startswith("nemo:"):
                name = str(self._folder / Path(name.removeprefix("nemo:")).name)
            if name:
                key = f"The tokenizer of {self.source.name}: model.tokenizer."
                return (
                    locate_file(name, f"{key}model")
                    if settings.model
                    else locate(name, f"{key}type")
                )
        raise WeightsError(
            f"{self.source.name} names no tokenizer. Set model.tokenizer.model or type."
        )

    def _token_count(self) -> int:
        """Count the tokenizer's tokens. The stored embedding has more rows, which are padding."""
        from sentencepiece import SentencePieceProcessor
        from transformers import AutoTokenizer

        source = self.tokenizer()
        try:
            if Path(source.name).is_file():
                return len(SentencePieceProcessor(model_file=source.name))
            return len(AutoTokenizer.from_pretrained(source.folder()))
        except (OSError, RuntimeError, ValueError) as error:
            raise WeightsError(
                f"Cannot load the tokenizer {source.name}: {first_line(error)}"
            ) from error


def _read_settings(path: Path) -> ModelConfig:
    values = dict(flatten(yaml.safe_load(path.read_bytes())))
    for key in _FIXED:
        foreign_keys.is_ignored(f"model.{key}", values.get(key))
    known = [key for key in all_keys(ModelConfig) if key.startswith(_READ) or key in _READ_DATA]
    given = {key: values[key] for key in known if values.get(key) is not None}
    return build(ModelConfig, nest({k: v for k, v in given.items() if "${" not in str(v)}), "model")
