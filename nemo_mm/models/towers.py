"""Vision towers of transformers, built only up to the layer whose output is used."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_mm.config.tower_shape import TowerShape, transformers_config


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
        self.post_layernorm = model.post_layernorm if shape.final_norm else nn.Identity()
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
        hidden = self.post_layernorm(run_layers(self.encoder.layers, hidden, self._recompute))
        return (
            hidden if self.shape.keeps_class_token else hidden[:, self.shape.class_token_length :]
        )


def run_layers(layers: nn.ModuleList, hidden: Tensor, recompute: bool) -> Tensor:
    for layer in layers:
        if recompute and hidden.requires_grad:
            hidden = checkpoint(layer, hidden, None, use_reentrant=False)
        else:
            hidden = layer(hidden, None)
    return hidden
