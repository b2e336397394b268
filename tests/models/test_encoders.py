"""Each encoder against the library that defines it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_mm.checkpoint.open_clip import open_clip_tower
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config import load_config
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.clip import ClipTower
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.models.encoders.whisper import AudioTower
from tests.support import models
from tests.support.samples import noise_image

VISION = "model.mm_cfg.vision_encoder"
PICTURE = noise_image(0, 50, 31)


def loaded(part, *overrides):
    settings = load_config(["+conf=demo", "~vision_encoder", *overrides]).model
    spec = resolve_model(settings)
    module = ClipTower(spec.tower) if part == "tower" else AudioTower(spec.audio)
    weights = WeightLoader(spec, settings, Path("cache"))
    for name, parameter in module.named_parameters():
        parameter.data = weights.read(f"{part}.{name}", tuple(parameter.shape)).float()
    return module.eval()


def features(tower):
    resize = Resizer(tower.spec)
    return tower(torch.tensor(resize(PICTURE, *resize.input_size(*PICTURE.size)))[None])


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize(("layer", "feature"), [(-2, "patch"), (-1, "cls_patch"), (0, "patch")])
def test_towers_of_transformers(family, layer, feature):
    model, processor = models.save_tower("tower", family)
    tower = loaded(
        "tower",
        f"{VISION}.from_pretrained=tower",
        f"{VISION}.vision_select_layer={layer}",
        f"{VISION}.vision_select_feature={feature}",
    )
    expected = model(
        **processor(PICTURE, return_tensors="pt"), output_hidden_states=True
    ).hidden_states[layer]
    torch.testing.assert_close(
        features(tower),
        expected[:, int((family, feature) == ("clip", "patch")) :],
        atol=1e-4,
        rtol=0,
    )
    assert len(tower.encoder.layers) == layer % 4


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_positions_are_interpolated_for_pictures_that_keep_their_shape(family):
    model, processor = models.save_tower("tower", family)
    tower = loaded("tower", f"{VISION}.from_pretrained=tower", "model.data.image_aspect_ratio=keep")
    pixels = processor(
        PICTURE, size={"height": 224, "width": 361}, do_center_crop=False, return_tensors="pt"
    )
    expected = model(
        **pixels, interpolate_pos_encoding=True, output_hidden_states=True
    ).hidden_states[-2]
    torch.testing.assert_close(features(tower), expected[:, -28 * 45 :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("quick", [False, True])
def test_open_clip(quick):
    open_clip = pytest.importorskip("open_clip")
    config = {
        "embed_dim": 8,
        "quick_gelu": quick,
        "vision_cfg": {
            "image_size": 24,
            "layers": 3,
            "width": 24,
            "head_width": 12,
            "patch_size": 8,
            "mlp_ratio": 2.5,
        },
        "text_cfg": {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 1, "layers": 1},
    }
    model = models._shaken(open_clip.CLIP(**config))
    Path("tower").mkdir()
    save_file(model.state_dict(), "tower/open_clip_model.safetensors")
    Path("tower/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    pixels = open_clip.image_transform(24, is_train=False)(PICTURE.resize((40, 24)))[None]
    expected = model.visual.forward_intermediates(pixels, indices=[1], output_fmt="NLC")[
        "image_intermediates"
    ][0]

    torch.save(
        {"epoch": 1, "state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}},
        "epoch_1.pt",
    )
    Path("Tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config(Path("Tiny.json").resolve())
    for name in ("tower", "open_clip:Tiny/epoch_1.pt"):
        tower = loaded("tower", f"{VISION}.from_pretrained={name}")
        found = tower(torch.tensor(Resizer(tower.spec)(PICTURE.resize((40, 24)), 24, 24))[None])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_open_clips_other_towers_are_refused_by_name():
    open_clip = pytest.importorskip("open_clip")
    assert open_clip_tower(open_clip.get_model_config("ViT-H-14"), "").num_attention_heads == 16
    for name, words in (("RN50", "layers="), ("convnext_base", "timm_model_name")):
        with pytest.raises(ConfigError, match=words):
            open_clip_tower(open_clip.get_model_config(name), name)


@pytest.mark.parametrize("source", ["tiny", "openai/whisper-tiny"])
def test_whisper(source):
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel

    if source == "tiny":
        sizes = {
            f"{side}_{name}": 2
            for side in ("encoder", "decoder")
            for name in ("layers", "attention_heads")
        }
        models._shaken(
            WhisperModel(WhisperConfig(d_model=16, num_mel_bins=128, **sizes))
        ).save_pretrained(source)
    else:
        models.downloaded(source)
    model = WhisperModel.from_pretrained(source, dtype=torch.float32).encoder
    sound = np.sin(np.arange(40_000) ** 1.3 / 200).astype(np.float32) * np.linspace(
        0, 0.7, 40_000, dtype=np.float32
    )
    spectrogram = WhisperFeatureExtractor(model.config.num_mel_bins)(
        sound, sampling_rate=16000, return_tensors="pt"
    )
    tower = loaded("audio_tower", f"model.mm_cfg.audio_encoder.from_pretrained={source}")
    with torch.no_grad():
        found = tower(torch.tensor(np.pad(sound, (0, 440_000)))[None])
        torch.testing.assert_close(
            found, model(spectrogram.input_features).last_hidden_state, atol=1e-4, rtol=0
        )
