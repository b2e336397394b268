"""`nemo-mm verify` passes a model that we compute rightly, and fails one that we do not."""

from pathlib import Path

import pytest

from tests.support import models, tiny_families
from tests.support.commands import nemo_mm
from tests.support.samples import noise_image

WRONG = """
from dataclasses import replace
import nemo_mm
from nemo_mm.models.families.llava import LlavaFamily

class Wrong(LlavaFamily):
    def from_hf(self, config, files):
        spec = super().from_hf(config, files)
        return replace(spec, {change})

nemo_mm.register_family("llava", Wrong)
"""


def findings(output):
    """The verdict of each line, by its sample and its subject."""
    lines = (line.partition(":") for line in output.out.splitlines()[:-1])
    return {(start[8:], rest.split()[0]): start.split()[0] for start, _, rest in lines}


def test_a_model_passes_also_on_the_users_image():
    models.save_llava("llava")
    noise_image(0, 61, 23).save("own.png")
    output = nemo_mm("verify", "llava", "--image=own.png")
    assert output.out.splitlines()[-1].startswith("Passed")
    assert findings(output)["own.png", "pixels"] == findings(output)["text", "logits"] == "ok"


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm", "llava_next", "gemma3", "gemma4"])
@pytest.mark.slow
def test_a_published_family_passes(name):
    found = findings(nemo_mm("verify", tiny_families.save(name)))
    assert set(found.values()) == {"ok"} and ("two images", "logits") in found
    assert (("a video", "logits") in found) == (name not in ("llava_next", "gemma3"))


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ("decoder=replace(spec.decoder, rotary_base=500.0)", ("text", "logits")),
        ("tower=replace(spec.tower, resample=2)", ("an image", "pixels")),
    ],
    ids=["logits", "pixels"],
)
@pytest.mark.slow
def test_a_family_that_computes_otherwise_fails(change, differs):
    models.save_llava("llava")
    Path("wrong.py").write_text(WRONG.format(change=change))
    output = nemo_mm("verify", "llava", "model.data.plugins=[wrong.py]", status=1)
    assert findings(output)[differs] == "DIFFERS" and findings(output)["text", "ids"] == "ok"


@pytest.mark.parametrize("name", ["qwen2_vl", "llava_onevision"])
@pytest.mark.slow
def test_a_base_model_without_a_chat_template_passes_and_so_does_its_export(name):
    Path(tiny_families.save(name), "chat_template.jinja").unlink()
    output = nemo_mm("verify", name)
    assert "has no chat template" in output.err and findings(output)["a video", "ids"] == "ok"
    nemo_mm("export", name, "out")
    assert findings(nemo_mm("verify", "out"))["a video", "logits"] == "ok"


def test_another_template_fails_at_the_ids():
    models.save_llava("llava")
    output = nemo_mm("verify", "llava", "model.data.conv_template=llama_3", status=1)
    assert "from token" in output.out and "Failed: the ids" in output.out
