"""Estimate the work and the memory of a vision transformer and its projector, from their sizes."""

from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.models.family import EncoderCost


def tower_cost(spec: ModelSpec, tower_trains: bool) -> EncoderCost:
    """Return the cost of one square frame of the tower's usual size."""
    if (tower := spec.tower) is None:
        return EncoderCost()
    width, inner, hidden = tower.hidden_size, tower.ffn_hidden_size, spec.decoder.hidden_size
    patches = (tower.image_size // tower.patch_dim) ** 2
    linear_layers, merged = spec.projector.linear_layers, spec.projector.merged_side**2
    # These count the multiply-adds of one patch's forward pass.
    layer = width * (4 * width + 2 * inner + 2 * patches)
    in_tower = tower.used_layers * layer + 3 * tower.patch_dim**2 * width
    projection = hidden * (width + (linear_layers - 1) * hidden / merged) if linear_layers else 0
    mlp_values = (3 if tower.activation == "quick_gelu" else 2) * inner
    projected_values = hidden * max(2 * linear_layers - 1, 1) / merged
    return EncoderCost(
        flops=2.0 * patches * ((3 if tower_trains else 1) * in_tower + 3 * projection),
        num_layers=tower.used_layers,
        layer_activations=patches * (8 * width + mlp_values),
        layer_inputs=patches * width,
        projector_activations=patches * (width + projected_values),
    )
