"""The audio encoder's shape, known without its weights."""

from dataclasses import dataclass, replace
from typing import Any

from nemo_mm.config.model_schema import AudioEncoderConfig
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError

SAMPLING_RATE = 16000
SAMPLES_PER_OUTPUT = 320
_KEY = "model.mm_cfg.audio_encoder"
_REQUIRED = ("hidden_size", "num_layers", "num_attention_heads")


@dataclass(frozen=True, kw_only=True)
class AudioShape:
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    mel_bins: int = 80
    window_seconds: int = 30
    stack: int = 4

    @property
    def positions(self) -> int:
        return self.window_seconds * SAMPLING_RATE // SAMPLES_PER_OUTPUT


def pretrained_audio(values: dict[str, Any], origin: str) -> AudioShape:
    from transformers import AutoConfig

    if values.get("model_type") != "whisper":
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            "as an audio encoder. Supported: whisper."
        )
    config = AutoConfig.for_model(**values)
    return AudioShape(
        hidden_size=config.d_model,
        ffn_hidden_size=config.encoder_ffn_dim,
        num_layers=config.encoder_layers,
        num_attention_heads=config.encoder_attention_heads,
        mel_bins=config.num_mel_bins,
        window_seconds=config.max_source_positions * SAMPLES_PER_OUTPUT // SAMPLING_RATE,
    )


def settle_audio(
    settings: AudioEncoderConfig, found: AudioShape | None, origin: str
) -> AudioShape | None:
    given = {name: getattr(settings, name) for name in _REQUIRED}
    if found is None and not any(given.values()):
        return None
    if found is None:
        if not all(given.values()) or given["hidden_size"] % given["num_attention_heads"]:
            raise ConfigError(
                f"Set {_KEY}.from_pretrained, or give {', '.join(_REQUIRED)} there for random "
                "weights. The heads must divide the width."
            )
        seconds = settings.window_seconds or 30
        found = AudioShape(
            ffn_hidden_size=4 * given["hidden_size"], window_seconds=seconds, **given
        )
    check_agreement(_KEY, settings, found, [*_REQUIRED, "window_seconds"], origin)
    return replace(found, stack=settings.stack or found.stack)
