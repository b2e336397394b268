import pytest

from tests.support.samples import noise_picture


@pytest.fixture
def question():
    noise_picture(99, 61, 37).save("photo.png")
    return {"image": "photo.png", "prompt": "What is the shape?"}
