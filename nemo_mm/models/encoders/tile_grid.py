"""InternVL's way to cut an image into tiles, which serves any square tower."""

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.errors import ConfigError

_USUAL_MOST_TILES = 12


def most_tiles(data: DataConfig, of_model: int) -> int:
    """Return the limit on an image's tiles, given the model's own. 1 leaves images whole."""
    tiles = of_model > 1 if data.crop_to_patches is None else data.crop_to_patches
    if tiles:
        return data.max_patches or (of_model if of_model > 1 else _USUAL_MOST_TILES)
    if data.crop_to_patches is None and (data.max_patches or 1) > 1:
        raise ConfigError(
            f"model.data.max_patches={data.max_patches} has no effect, as this model takes images "
            "whole. Set model.data.crop_to_patches=true too."
        )
    return 1


def tile_grid(width: int, height: int, side: int, most: int, least: int = 1) -> tuple[int, int]:
    """Return the columns and rows of the grid whose shape is nearest to the image's."""
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    columns, rows = get_optimal_tiled_canvas((height, width), (side, side), least, most)
    return columns, rows
