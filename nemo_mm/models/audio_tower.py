"""Whisper's encoder, from transformers. It makes its own spectrogram, on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_mm.config.audio_shape import SAMPLING_RATE, AudioShape
from nemo_mm.models.towers import run_layers

_FFT, _HOP = 400, 160


class AudioTower(nn.Module):
    """Its parameters have the names that they have in transformers."""

    def __init__(self, shape: AudioShape, device: torch.device, recompute: bool = False) -> None:
        from transformers import WhisperConfig
        from transformers.audio_utils import mel_filter_bank
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        self.shape, self._recompute = shape, recompute
        config = WhisperConfig(
            d_model=shape.hidden_size,
            encoder_ffn_dim=shape.ffn_hidden_size,
            encoder_layers=shape.num_layers,
            encoder_attention_heads=shape.num_attention_heads,
            num_mel_bins=shape.mel_bins,
            max_source_positions=shape.positions,
            attn_implementation="sdpa",
        )
        with torch.device("meta"):  # the weights come later
            model = WhisperEncoder(config)
        self.conv1 = model.conv1
        self.conv2 = model.conv2
        self.embed_positions = model.embed_positions
        self.layers, self.layer_norm = model.layers, model.layer_norm
        self.to_empty(device=device)
        filters = mel_filter_bank(
            _FFT // 2 + 1, shape.mel_bins, 0, SAMPLING_RATE / 2, SAMPLING_RATE, "slaney", "slaney"
        )
        # Not buffers: they stay in float32 when the weights are cast.
        self._filters = torch.tensor(filters.T, dtype=torch.float32, device=device)
        self._window = torch.hann_window(_FFT, device=device)

    def forward(self, sound: Tensor) -> Tensor:
        """[windows, samples] to [windows, positions, width]."""
        hidden = self._log_mel(sound).to(self.conv1.weight.dtype)
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(hidden)))).transpose(1, 2)
        hidden = hidden + self.embed_positions(torch.arange(hidden.shape[1], device=hidden.device))
        return self.layer_norm(run_layers(self.layers, hidden, self._recompute))

    def _log_mel(self, sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound, _FFT, _HOP, window=self._window, return_complex=True)
        levels = (self._filters @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4
