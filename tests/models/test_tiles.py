"""Tiled models in training, in the feature cache and in exports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.data.sample import MediaItem
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, tiny_families
from tests.support.chats import user
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    FROZEN_TOWER,
    LORA,
    OVERLAP,
    TP2,
    curve,
    run_alone,
    run_ranks,
    train,
    train_rank,
)
from tests.support.samples import noise_image, record, write_records, write_video

pytestmark = pytest.mark.slow
TILES, CROPS = "model.data.do_image_splitting=true", "model.data.crop_to_patches=true"
AUTO = "model.data.do_image_splitting=auto"
QUESTION = [user([{"type": "image"}, {"type": "text", "text": "Why?"}])]


def one_step(name, *more):
    chats = parity.write_data(has_video=False)
    overrides = parity.overrides(tiny_families.save(name), len(chats), *more)
    return run_ranks(1, train_rank, [*overrides, "trainer.max_steps=1"])


def tiles_of(location, *overrides):
    media = SavedModel.open(location, overrides).processor.media
    return media.encoder_input(MediaItem("image", None, 1, 37, 83)).work


def plain_logits(model, folder, question):
    """From transformers with its default processor, and no keyword that steers it."""
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    inputs = processor([[Image.open(question["image"])]], [text], return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits[0].numpy(), inputs.pixel_values.shape[:-3].numel()


@pytest.fixture
def photo():
    noise_image(7, 640, 300).save("photo.png")
    return {"image": "photo.png", "prompt": "<image>Why?"}


@pytest.mark.parametrize("name", ["smolvlm", "idefics3"])
def test_pixels_are_pillows_where_torchvision_has_no_lanczos_filter(name, monkeypatch):
    from transformers.models.auto import image_processing_auto as auto

    names = ["SmolVLMImageProcessor", "Idefics3ImageProcessor"]  # as with torchvision 0.26
    monkeypatch.setattr(auto, "DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS", names)
    media = SavedModel.open(tiny_families.save(name), [TILES]).processor.media
    image, item = noise_image(7, 83, 37), MediaItem("image", None, 1, 37, 83)
    theirs = AutoProcessor.from_pretrained(name).image_processor
    expected = theirs([[image]], return_tensors="np").pixel_values
    np.testing.assert_allclose(media.preprocess(item, [image])["pixel_values"], expected, atol=1e-6)
    assert media.encoder_input(item).work == expected.shape[1]


def test_a_tower_spread_over_tensor_ranks_gets_its_whole_gradient():
    """One image leaves a rank without work, and of several, each rank encodes only some."""
    chats = parity.write_data(has_video=True)
    overrides = parity.overrides(tiny_families.save("llava_onevision"), len(chats))
    outcomes = run_ranks(2, parity.our_step, [*overrides, TP2, "model.micro_batch_tokens=200"])
    model, processor = parity.load_theirs("llava_onevision")
    inputs = [parity.their_inputs(processor, chat) for chat in chats]
    parity.their_loss(model, inputs, outcomes[0][2]).backward()
    found = models.whole_tensors([outcome[1] for outcome in outcomes])
    parity.assert_same_gradients(found, parity.their_gradients(model, "llava_onevision"))


@pytest.mark.parametrize("name", ["llava_onevision", "gemma3"])
def test_cached_features_of_tiles_change_no_loss(name):
    """The same image is met alone and in company, which OneVision cuts up differently."""
    chats = parity.write_data(has_video=name != "gemma3")
    data = ("image_folder=.", "conv_template=auto", "cache_dir=cache")
    options = [*models.restored(tiny_families.save(name)), *(f"model.data.{key}" for key in data)]
    options += [FROZEN_TOWER, f"model.global_batch_size={len(chats)}", "trainer.max_steps=2"]
    expected = curve(train("plain", "data.jsonl", *options))
    for run in ("cold", "warm"):
        found = curve(train(run, "data.jsonl", *options, "model.data.feature_cache_gib=1"))
        assert found == pytest.approx(expected, rel=1e-5)
    assert len(list(Path("cache/features").glob("*/*/*.entry"))) == (2 if name == "gemma3" else 5)


@pytest.mark.parametrize(
    ("name", "keys", "tiles"),
    [
        ("internvl", "crop_to_patches=false", 1),
        ("smolvlm", "do_image_splitting=true image_longest_edge=64", 3),
        ("gemma3", "image_do_pan_and_scan=true", 3),
    ],
)
def test_a_run_and_its_export_keep_the_tiling_of_training(name, keys, tiles, photo):
    one_step(name, *(f"model.data.{key}" for key in keys.split()))
    nemo_mm("export", "run", "export")
    expected, their_tiles = plain_logits(parity.load_theirs("export")[0], "export", photo)
    assert their_tiles == tiles
    for location in ("run/checkpoints/step_00000001", "export"):
        np.testing.assert_allclose(models.logits(location, photo)[0], expected, atol=1e-4)


def test_a_smolvlm_trained_on_whole_images_stays_so_until_tiles_are_asked_for(photo):
    chats = parity.write_data(has_video=False)
    overrides = parity.overrides(tiny_families.save("idefics3"), len(chats), "trainer.max_steps=1")
    assert TILES in nemo_mm("train", *overrides).err
    nemo_mm("export", "run", "whole")
    for location in ("run", "whole"):
        from_it = SavedModel.open("idefics3", [f"model.restore_from_path={location}", AUTO])
        assert from_it.processor.spec.published is None
        assert (tiles_of(location), tiles_of(location, TILES)) == (1, 7)
    nemo_mm("export", "run", "tiled", TILES)
    expected, _ = plain_logits(parity.load_theirs("tiled")[0], "tiled", photo)
    (found,) = models.logits("whole", photo, overrides=[TILES])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["llava_next", "gemma3"])
def test_peft_loads_an_adapter_whose_projector_has_bare_weights(name, photo):
    from peft import PeftModel

    one_step(name, *LORA, FROZEN_TOWER, "model.optim.projector_lr=0.1")
    nemo_mm("export", "run", "adapter", "--adapter")
    assert not Path("adapter/base").exists()
    model = PeftModel.from_pretrained(parity.load_theirs(name)[0], "adapter")
    expected, _ = plain_logits(model, name, photo)
    np.testing.assert_allclose(models.logits("run", photo)[0], expected, atol=1e-4)


def test_tower_layers_past_the_features_are_exported_beside_the_others():
    nemo_mm("export", tiny_families.save("llava_next"), "export")
    before, after = (
        load_file(f"{folder}/model.safetensors") for folder in ("llava_next", "export")
    )
    assert all(".vision_model." in name for name in after if name.startswith("vision_tower"))
    plain = [{n.replace("vision_model.", ""): t for n, t in s.items()} for s in (after, before)]
    models.assert_same_bits(*plain)


def test_tiles_of_a_llava_are_so_many_images_and_transformers_gets_it_without_them(mixed_data):
    models.save_llava("llava")
    options = [*models.restored("llava"), CROPS, "model.data.max_patches=2", "trainer.max_steps=2"]
    expected = curve(train("run", mixed_data, *options))
    assert curve(train("tp", mixed_data, *options, TP2, ranks=2)) == pytest.approx(expected, 1e-4)
    assert "crop_to_patches=false" in nemo_mm("export", "run", "ours").out
    nemo_mm("export", "run", "whole", "model.data.crop_to_patches=false")
    assert [tiles_of(location) for location in ("run", "ours", "whole")] == [3, 3, 1]

    picture = noise_image(0, 48, 24)
    tiles = [picture.crop((x, 0, x + 24, 24)) for x in (0, 24)] + [picture.resize((24, 24))]
    picture.save("photo.png")
    (found,) = models.logits("ours", {"image": "photo.png", "prompt": "Why?"})
    model, processor = parity.load_theirs("whole")
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    inputs = processor(tiles, text.replace("<image>", "<image>" * 3), return_tensors="pt")
    np.testing.assert_allclose(found, model(**inputs).logits[0].detach(), atol=1e-4)


def test_an_internvl_from_before_transformers_5_keeps_its_own_head():
    config, processor = tiny_families.describe("internvl")
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    for part in (AutoModelForImageTextToText.from_config(config), processor):
        part.save_pretrained("old")
    values = json.loads(Path("old/config.json").read_text())
    del values["tie_word_embeddings"]
    Path("old/config.json").write_text(json.dumps(values))
    nemo_mm("export", "old", "export")
    models.assert_same_bits(*(load_file(f"{one}/model.safetensors") for one in ("export", "old")))


def _our_answers(questions):
    import nemo_mm

    model = nemo_mm.load("run", ["trainer.accelerator=cpu"])
    return [
        model.generate(f"<{kind}>What is this?", **{f"{kind}s": [name]}, max_new_tokens=6)
        for kind, name in questions.items()
    ]


def test_the_published_smolvlm2_answers_as_in_transformers_after_a_lora_run():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    models.downloaded(name)
    noise_image(0, 640, 300).save("photo.png")
    write_video("clip.mp4", [noise_image(at, 64, 48) for at in range(16)], 8)
    data = write_records("data.json", [record("What is this?", "A test.")])
    keys = (
        "model.data.image_longest_edge=1024",
        "model.global_batch_size=1",
        "trainer.max_steps=1",
    )
    train(
        "run",
        data,
        *models.restored(name),
        "model.data.conv_template=auto",
        AUTO,
        *keys,
        *LORA,
        FROZEN_TOWER,
    )
    nemo_mm("export", "run", "export")
    model, processor = parity.load_theirs("export")
    frames, times = load_video("clip.mp4", backend="pyav")
    media = {
        "image": {"images": [[Image.open("photo.png")]]},
        "video": {"videos": [[frames]], "video_metadata": [times], "do_sample_frames": True},
    }
    answers = run_alone(_our_answers, {"image": "photo.png", "video": "clip.mp4"})
    for kind, found in zip(media, answers, strict=True):
        chat = [user([{"type": kind}, {"type": "text", "text": "What is this?"}])]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[text], return_tensors="pt", **media[kind])
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=6)
        new = ids[0, inputs.input_ids.shape[1] :]
        assert found.strip() == processor.decode(new, skip_special_tokens=True).strip()


def test_the_newline_feature_trains_under_overlapped_reduction():
    """Some micro-batches have no image, and a weight is read only once it has been gathered."""
    chats = parity.write_data(has_video=False)
    folder = tiny_families.save("llava_next")
    overrides = parity.overrides(folder, len(chats), "trainer.max_steps=3")
    overrides += ["model.data.packing=false", "model.micro_batch_size=1"]
    overlap = [*OVERLAP, "model.optim.overlap_param_sync=true", "model.data.num_workers=1"]
    curves = []
    for ranks, more in ((1, []), (2, overlap)):
        run_ranks(ranks, train_rank, [*overrides, *more, f"exp_manager.explicit_log_dir={ranks}"])
        curves.append(curve(read_metrics(Path(f"{ranks}/metrics.jsonl"))))
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
