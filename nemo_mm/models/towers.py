"""Vision towers of transformers, built only up to the layer whose output is used."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_mm.config.tower_shape import TowerShape


def transformers_config(shape: TowerShape, layers: int) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        f"{shape.model_type}_vision_model",
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=shape.num_attention_heads,
        image_size=shape.image_size,
        patch_size=shape.patch_dim,
        hidden_act=shape.activation,
        layer_norm_eps=shape.norm_epsilon,
    )


class Tower(nn.Module):
    """Its parameters have the names that they have in transformers."""

    def __init__(self, shape: TowerShape, device: torch.device, recompute: bool = False) -> None:
        from transformers import AutoModel

        super().__init__()
        self.shape, self._recompute = shape, recompute
        with torch.device("meta"):  # the weights come later
            model = AutoModel.from_config(
                transformers_config(shape, shape.used_layers), attn_implementation="sdpa"
            )
        model = getattr(model, "vision_model", model)
        self.embeddings, self.encoder = model.embeddings, model.encoder
        self.pre_layrnorm = getattr(model, "pre_layrnorm", nn.Identity())  # CLIP's spelling
        self.to_empty(device=device)
        self.embeddings.position_ids.copy_(torch.arange(self.embeddings.num_positions))
        # Not buffers: they stay in float32 when the weights are cast.
        self._mean, self._std = (torch.tensor(v, device=device) for v in (shape.mean, shape.std))

    def forward(self, pixels: Tensor) -> Tensor:
        """[frames, height, width, 3] to [frames, patches, width]. Floats are normalised already."""
        if pixels.dtype == torch.uint8:
            pixels = (pixels / 255 - self._mean) / self._std
        pixels = pixels.permute(0, 3, 1, 2).to(self.embeddings.patch_embedding.weight.dtype)
        resized = list(pixels.shape[2:]) != self.shape.crop_size
        if resized:  # interpolation reads the weight directly, past the hook that gathers it
            self.embeddings.position_embedding(self.embeddings.position_ids[:, :0])
        hidden = self.pre_layrnorm(self.embeddings(pixels, interpolate_pos_encoding=resized))
        for layer in self.encoder.layers:
            recomputes = self._recompute and hidden.requires_grad
            hidden = (
                checkpoint(layer, hidden, None, use_reentrant=False)
                if recomputes
                else layer(hidden, None)
            )
        return (
            hidden if self.shape.keeps_class_token else hidden[:, self.shape.class_token_length :]
        )
