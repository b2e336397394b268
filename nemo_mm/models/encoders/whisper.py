"""Whisper's encoder: its configuration, its windows of audio, its cost and the module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_mm.config.model_spec import AudioSpec, ModelSpec
from nemo_mm.config.parts_schema import AudioEncoderConfig
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.projectors import Projector
from nemo_mm.models.encoders.recompute import run_layer

SAMPLING_RATE = 16000
SAMPLES_PER_OUTPUT = 320
_FFT, _HOP = 400, 160
_KEY = "model.mm_cfg.audio_encoder"
_REQUIRED = ("hidden_size", "num_layers", "num_attention_heads")


def read_audio(values: dict[str, Any], origin: str) -> AudioSpec:
    from transformers import AutoConfig

    if values.get("model_type") != "whisper":
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            "as an audio encoder. Supported: whisper."
        )
    config = AutoConfig.for_model(**values)
    return AudioSpec(
        hidden_size=config.d_model,
        ffn_hidden_size=config.encoder_ffn_dim,
        num_layers=config.encoder_layers,
        num_attention_heads=config.encoder_attention_heads,
        mel_bins=config.num_mel_bins,
        window_seconds=config.max_source_positions * SAMPLES_PER_OUTPUT // SAMPLING_RATE,
    )


def resolve_audio(
    settings: AudioEncoderConfig, audio: AudioSpec | None, origin: str
) -> AudioSpec | None:
    """Return the pretrained spec, checked against the settings, or else the spec they describe.

    The result is None if there is no audio encoder.
    """
    given = {name: getattr(settings, name) for name in _REQUIRED}
    if audio is None and not any(given.values()):
        return None
    if audio is None:
        if not all(given.values()) or given["hidden_size"] % given["num_attention_heads"]:
            raise ConfigError(
                f"Set {_KEY}.from_pretrained, or give {', '.join(_REQUIRED)} there for random "
                "weights. The heads must divide the width."
            )
        seconds = settings.window_seconds or 30
        audio = AudioSpec(ffn_hidden_size=4 * given["hidden_size"], window_seconds=seconds, **given)
    check_agreement(_KEY, settings, audio, [*_REQUIRED, "window_seconds"], origin)
    return replace(audio, stack=settings.stack or audio.stack)


def _positions(spec: AudioSpec) -> int:
    return window_samples(spec) // SAMPLES_PER_OUTPUT


def window_samples(spec: AudioSpec) -> int:
    return spec.window_seconds * SAMPLING_RATE


def num_audio_features(spec: AudioSpec, samples: int) -> int:
    """Count a clip's features. There are at least two, to overwrite a start and an end token."""
    return max(-(-samples // (SAMPLES_PER_OUTPUT * spec.stack)), 2)


def flops_per_window(spec: AudioSpec, trains: bool) -> float:
    positions = _positions(spec)
    layer = spec.hidden_size * (4 * spec.hidden_size + 2 * spec.ffn_hidden_size + 2 * positions)
    return 2.0 * (3 if trains else 1) * positions * spec.num_layers * layer


class AudioTower(nn.Module):
    """This is Whisper's encoder, with transformers' names for its parameters."""

    def __init__(self, spec: AudioSpec, recompute: bool = False) -> None:
        from transformers import WhisperConfig
        from transformers.audio_utils import mel_filter_bank
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        self._recompute = recompute
        config = WhisperConfig(
            d_model=spec.hidden_size,
            encoder_ffn_dim=spec.ffn_hidden_size,
            encoder_layers=spec.num_layers,
            encoder_attention_heads=spec.num_attention_heads,
            num_mel_bins=spec.mel_bins,
            max_source_positions=_positions(spec),
            attn_implementation="sdpa",
        )
        with torch.device("meta"):  # the weights come later
            model = WhisperEncoder(config)
        self.conv1 = model.conv1
        self.conv2 = model.conv2
        self.embed_positions = model.embed_positions
        self.layers, self.layer_norm = model.layers, model.layer_norm
        self.to_empty(device=torch.get_default_device())
        filters = mel_filter_bank(
            _FFT // 2 + 1, spec.mel_bins, 0, SAMPLING_RATE / 2, SAMPLING_RATE, "slaney", "slaney"
        )
        # They are not buffers, so that they stay in float32 when the weights are cast.
        self._filters = torch.tensor(filters.T, dtype=torch.float32)
        self._window = torch.hann_window(_FFT)

    def forward(self, windows: Tensor) -> Tensor:
        """Encode audio [windows, samples] to [windows, positions, width]."""
        hidden = self._log_mel(windows).to(self.conv1.weight.dtype)
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(hidden)))).transpose(1, 2)
        hidden = hidden + self.embed_positions(torch.arange(hidden.shape[1], device=hidden.device))
        for layer in self.layers:
            hidden = run_layer(layer, hidden, self._recompute)
        return self.layer_norm(hidden)

    def _log_mel(self, windows: Tensor) -> Tensor:
        spectrum = torch.stft(windows, _FFT, _HOP, window=self._window, return_complex=True)
        levels = (self._filters @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class AudioEncoder(nn.Module):
    """The audio tower and its projector. Any family's model may have them beside its own."""

    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        super().__init__()
        assert spec.audio is not None
        self._stack = spec.audio.stack
        self.audio_tower = AudioTower(spec.audio, recompute)
        self.audio_projector = Projector(
            spec.audio_projector, spec.audio.hidden_size * self._stack, spec.decoder.hidden_size
        )

    def forward(self, clips: Sequence[Tensor], num_features: Sequence[int]) -> Tensor:
        """Map each clip's windows [windows, samples] to the features of all [features, hidden]."""
        width, weight = self.audio_projector.input_width, self.audio_tower.conv1.weight
        inputs = [weight.new_zeros(0, width)]
        if clips:
            outputs = self.audio_tower(torch.cat(list(clips))).split([len(clip) for clip in clips])
            for windows, count in zip(outputs, num_features, strict=True):
                # Negative padding cuts off the silence after the clip.
                steps = windows.flatten(0, 1)
                steps = F.pad(steps, (0, 0, 0, count * self._stack - len(steps)))
                inputs.append(steps.reshape(-1, width))
        elif weight.requires_grad:  # overlapped reduction waits for every parameter's gradient
            silence = torch.zeros(1, 2 * SAMPLES_PER_OUTPUT, device=weight.device)
            inputs = [self.audio_tower(silence)[:0].reshape(0, width)]
        return self.audio_projector(torch.cat(inputs))
