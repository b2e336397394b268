"""Several LoRA adapters on one joined layer, computed as one wider adapter."""

from torch import Tensor


def spread_up(up: Tensor, takes: Tensor | None) -> Tensor:
    """Widen `up` [outputs, rank] to [outputs, adapters x rank], with zeros for others' adapters.

    `takes` [outputs, adapters] says which adapter each output takes from.
    """
    return up if takes is None else (takes[:, :, None] * up[:, None]).flatten(1)
