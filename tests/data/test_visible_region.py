"""The region that grounding boxes are placed by is the one that preprocessing keeps."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.errors import DataError
from nemo_mm.models.families.llava import LlavaProcessor
from nemo_mm.models.families.smolvlm import SmolVlmProcessor
from tests.support import text

TOWERS = {
    "crops": (LlavaProcessor, {"short_side": 96}),
    "crops both sides": (LlavaProcessor, {"short_side": 128}),
    "stretches": (LlavaProcessor, {"short_side": None}),
    "resizes twice": (SmolVlmProcessor, {"short_side": None, "long_side": 200}),
}


@pytest.fixture(scope="module")
def model():
    settings = text.model_settings()
    return settings.data, resolve_model(settings)


def library_for(model, aspect, tower="crops", **options):
    (data, spec), (processor, changes) = model, TOWERS[tower]
    data = replace(data, **options)
    spec = replace(spec, tower=replace(spec.tower, image_size=96, aspect=aspect, **changes))
    return MediaLibrary(data, processor(spec, data), data, Path())


def assert_box_is_followed(library, name, drawn):
    region = library.visible_region(name)
    (pixels,) = library.load(library.describe("image", name))
    assert region.input_size == (pixels.shape[1], pixels.shape[0])
    rows, columns = np.nonzero((pixels[..., 0] > 127) & (pixels[..., 1] < 50))
    found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    corner, size = np.array(region.box[:2]), np.subtract(region.box[2:], region.box[:2])
    expected = (np.reshape(drawn, (2, 2)) - corner) / size * region.input_size
    np.testing.assert_allclose(found, expected.ravel(), atol=1)


def drawing(size):
    x, y, unit = size[0] // 2, size[1] // 2, min(size) // 10
    box = (x - 3 * unit, y - unit, x + unit, y + 2 * unit)
    image = Image.new("RGB", size)
    image.paste("red", box)
    return image, box


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("aspect", ["square", "pad", "keep"])
def test_a_drawn_rectangle_lands_where_the_region_says(aspect, tower, model):
    for size, most in (((301, 120), None), ((90, 171), None), ((400, 250), 150**2)):
        image, box = drawing(size)
        image.save("a.bmp")
        library = library_for(model, aspect, tower, image_max_pixels=most)
        assert library.visible_region("a.bmp")[:2] == size
        assert_box_is_followed(library, "a.bmp", box)


def test_a_long_strip(model):
    image, box = drawing((3001, 40))
    image.save("a.bmp")
    assert_box_is_followed(library_for(model, "square"), "a.bmp", box)


def test_the_region_is_that_of_the_upright_image(model):
    image, box = drawing((100, 200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("a.png", exif=exif)
    library = library_for(model, "pad")
    assert library.visible_region("a.png") == (100, 200, (-50, 0, 150, 200), (96, 96))
    assert_box_is_followed(library, "a.png", box)


def test_another_region_needs_another_index(model):
    assert library_for(model, "pad").identity() != library_for(model, "square").identity()


def test_a_processor_that_does_not_know_its_region_places_no_boxes():
    with pytest.raises(DataError, match="boxes cannot be placed, since MediaProcessor"):
        MediaProcessor().visible_region(10, 10)
