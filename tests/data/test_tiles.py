"""What the tiled families make of images and videos, and the keys that steer it. No weights."""

import json
import multiprocessing
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers as t
from PIL import Image, ImageFile

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.media.image_files import MAX_PIXELS
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.write_packs import pack_dataset
from nemo_mm.errors import ConfigError, DataError
from tests.support import datasets, models, tiny_families
from tests.support.chats import answer, user
from tests.support.samples import GOLDEN, noise_image, record, write_records, write_video

COUNTS = json.loads((GOLDEN / "families_counts.json").read_text())["families"]
TILES, CROPS = "model.data.do_image_splitting=true", "model.data.crop_to_patches=true"
PAN = "model.data.image_do_pan_and_scan=true"
# A group of counts -> the published tower's image and patch sizes, and the keys that it needs.
PUBLISHED = {
    "smolvlm": (512, 16, TILES),
    "idefics3": (364, 14, TILES),
    "internvl": (448, 14),
    "llava_next": (336, 14),
    "llava_onevision": (384, 14),
    "gemma3": (896, 14),
    "gemma3 with pan and scan": (896, 14, PAN),
}


def describe(name):
    """Write a tiny model's files other than its weights, and return the overrides that take it."""
    config, processor = tiny_families.describe(name)
    config.save_pretrained(name)
    processor.save_pretrained(name)
    data = ("conv_template=auto", "image_folder=.")
    return [*models.restored(name), *(f"model.data.{key}" for key in data)]


def edit(path, change):
    values = json.loads(Path(path).read_text())
    change(values)
    Path(path).write_text(json.dumps(values))


def processor_of(*overrides):
    return datasets.prepared("unused", *overrides)[1]


def samples_of(records, *overrides):
    path = write_records("a.jsonl", records)
    part = datasets.run_data(path, *overrides, "model.encoder_seq_length=2048").corpus.parts[0]
    return [sample for at in range(len(records)) for sample in part.samples(at)]


def image(width, height):
    return MediaItem("image", None, 1, height, width)


def tiles_of(overrides, width=83, height=37):
    return processor_of(*overrides).media.encoder_input(image(width, height)).work


@pytest.mark.parametrize("group", PUBLISHED)
@pytest.mark.slow_matrix(every=7)
def test_counts_from_sizes_are_those_of_the_published_processors(group):
    (size, patch, *keys), name = PUBLISHED[group], group.split()[0]
    overrides, settings = describe(name), COUNTS[group]["settings"]

    def as_published(values):
        values["vision_config"].update(image_size=size, patch_size=patch)
        values.update(
            {key: settings[key] for key in values.keys() & settings.keys()},
            **{"mm_tokens_per_image": 256} if name == "gemma3" else {},
        )

    def with_settings(values):
        for part in (values, values["image_processor"]):
            part.update({key: settings[key] for key in part.keys() & settings.keys()})

    edit(f"{name}/config.json", as_published)
    edit(f"{name}/processor_config.json", with_settings)
    media = processor_of(*overrides, *keys).media
    for case in COUNTS[group]["images"]:
        item = media.encoder_input(image(case["width"], case["height"]))
        found = (media.layout(item).num_features, item.work)
        assert found == (case["tokens"], np.prod(case["tower_input"][:-3])), case


@pytest.mark.parametrize("name", ["smolvlm", "internvl", "llava_next", "llava_onevision", "gemma3"])
@pytest.mark.slow
def test_images_that_share_a_remembered_layout_have_the_same_tokens(name):
    overrides = describe(name) + {"smolvlm": [TILES], "gemma3": [PAN]}.get(name, [])
    media, theirs = processor_of(*overrides).media, t.AutoProcessor.from_pretrained(name)
    options = {"do_pan_and_scan": True} if name == "gemma3" else {}
    longest = 1200 if name == "gemma3" else 130
    for width, height in np.random.default_rng(0).integers(4, longest, (150, 2)).tolist():
        pieces = media.layout(image(width, height)).pieces
        inputs = theirs([[Image.new("RGB", (width, height))]], media.spellings["image"], **options)
        text = "".join(piece.text * piece.repeat for piece in pieces)
        assert theirs.tokenizer.encode(text) == inputs.input_ids[0], (width, height)


def test_indexing_reads_only_headers_and_counts_tiles(monkeypatch):
    noise_image(0, 83, 37).save("wide.jpg")
    overrides = describe("llava_onevision")
    records = [record("<image>" * n + "Why?", "So.", image=["wide.jpg"] * n) for n in (1, 2)]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    corpus = datasets.run_data(write_records("a.jsonl", records), *overrides).corpus
    theirs = t.AutoProcessor.from_pretrained("llava_onevision").image_processor
    assert corpus.frames.tolist() == [len(theirs(Image.new("RGB", (83, 37))).pixel_values[0]), 2]


def test_the_limit_on_an_images_size_holds():
    Image.new("1", (16000, 16000)).save("huge.png")
    Image.new("1", (20000, 1)).save("strip.png")  # which would be padded to a square
    records = [
        record("<image>Why?", "So.", image="huge.png"),
        record("<image><image>Why?", "So.", image=["strip.png"] * 2),
    ]
    report = datasets.check(write_records("a.jsonl", records), *describe("llava_onevision"))
    assert [f"limit of {MAX_PIXELS:,}" in str(one) for one in report["problems"]] == [True] * 2


def test_cached_features_are_not_found_under_another_tiling():
    noise_image(0, 40, 40).save("a.png")
    smol, intern, one = map(describe, ("smolvlm", "internvl", "llava_onevision"))

    def name(overrides, count=1):
        library = processor_of(*overrides).library(SourceOptions(), Path())
        return library.fingerprint(library.describe_all([("image", "a.png")] * count)[0])

    names = [
        *(name(smol), name([*smol, TILES])),
        name([*smol, TILES, "model.data.image_longest_edge=64"]),
        *(name(intern), name([*intern, "model.data.max_patches=2"])),
        *(name(one), name(one, count=2), name([]), name([CROPS])),
    ]
    assert len({*names}) == len(names)


def test_smolvlm_has_tiles_only_when_asked():
    smol, auto = describe("smolvlm"), "model.data.do_image_splitting=auto"
    assert tiles_of(smol) == 1 and processor_of(*smol).spec.published is None
    assert tiles_of([*smol, TILES]) == tiles_of([*smol, auto]) == 2 * 3 + 1
    edges = [tiles_of([*smol, TILES, f"model.data.image_longest_edge={n}"]) for n in (32, 64)]
    assert edges == [1, 1 * 2 + 1]
    assert tiles_of([auto]) == 1  # any other family takes it too


def test_smolvlm_takes_the_frames_that_its_processor_samples_and_writes_their_times():
    frames = [noise_image(at, 56, 40) for at in range(26)]
    write_video("clip.mkv", frames, 8, "ffv1")
    parts = [{"type": "video", "video": "clip.mkv"}, {"type": "text", "text": "Fog."}]
    chat = [user(parts[:1]), answer(parts[1:])]
    (sample,) = samples_of([{"messages": chat}], *describe("smolvlm"), TILES)
    theirs = t.AutoProcessor.from_pretrained("smolvlm")
    inputs = theirs(
        text=[theirs.apply_chat_template(chat)],
        videos=[[np.stack(frames)]],
        video_metadata=[t.video_utils.VideoMetadata(26, 8, duration=26 / 8)],
        do_sample_frames=True,
        return_tensors="pt",
    )
    assert sample.tokens.tolist() == inputs.input_ids[0].tolist()
    assert "Frame from 00:03" in theirs.decode(sample.tokens) and sample.frames == 3


def test_tile_tokens_typed_in_a_message_stay_text():
    overrides = [*describe("idefics3"), TILES]
    (sample,) = samples_of([record("<row_1_col_1><global-img>", "So.")], *overrides)
    tokens = t.AutoTokenizer.from_pretrained("idefics3").convert_ids_to_tokens(sample.tokens)
    assert not {"<row_1_col_1>", "<global-img>"} & {*tokens}


@pytest.mark.parametrize("size", [(83, 37), (41, 70), (30, 31), (200, 190)])
def test_a_model_from_parts_gets_internvls_tiles(size):
    processor, picture = processor_of(CROPS, "model.data.max_patches=6"), noise_image(0, *size)
    tower, media = processor.spec.tower, processor.media
    theirs = t.GotOcr2ImageProcessorPil(
        size={"height": tower.image_size, "width": tower.image_size},
        **{"crop_to_patches": True, "max_patches": 6, "do_rescale": False, "do_normalize": False},
    )
    expected = np.stack(theirs(picture).pixel_values).transpose(0, 2, 3, 1)
    item = media.encoder_input(image(*size))
    assert np.array_equal(media.preprocess(item, [picture]), expected)
    assert media.layout(item).num_features == len(expected) * datasets.features_per_image()
    assert media.visible_region(*size).box == (0, 0, *size)


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("smolvlm", "image_longest_edge=64", "Set model.data.do_image_splitting=true"),
        ("smolvlm", "do_image_splitting=true image_longest_edge=999", "at most 192"),
        ("smolvlm", "do_image_splitting=true image_aspect_ratio=pad", "has no effect"),
        ("smolvlm", "crop_to_patches=true", "is for InternVL"),
        ("llava_next", "image_do_pan_and_scan=true", "is for Gemma 3"),
        (None, "do_image_splitting=true", "is for SmolVLM"),
        (None, "max_patches=4", "Set model.data.crop_to_patches=true"),
        (None, "crop_to_patches=true image_aspect_ratio=pad", "image_aspect_ratio=square"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(name, keys, words):
    overrides = describe(name) if name else []
    with pytest.raises(ConfigError, match=words):
        processor_of(*overrides, *(f"model.data.{key}" for key in keys.split()))


@pytest.mark.parametrize(
    ("name", "part", "values", "words"),
    [
        ("llava_next", None, {"vision_feature_layer": [-1, -2]}, "several layers"),
        ("llava_next", None, {"vision_feature_select_strategy": "full"}, "exactly the patches"),
        ("llava_next", None, {"image_grid_pinpoints": [[32, 64]]}, "Make them equal"),
        ("llava_next", "vision_config", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ("llava_onevision", None, {"vision_aspect_ratio": "anyres_max_2"}, "Make them equal"),
        ("internvl", "vision_config", {"use_mask_token": True}, "mask token"),
        ("gemma3", None, {"mm_tokens_per_image": 9}, "mm_tokens_per_image=9"),
    ],
)
def test_a_config_value_that_is_not_followed_is_an_error(name, part, values, words):
    overrides = describe(name)
    edit(f"{name}/config.json", lambda config: (config[part] if part else config).update(values))
    with pytest.raises(ConfigError, match=words):
        processor_of(*overrides, "model.route=megatron")


def test_stored_packs_refuse_tiles():
    for overrides, words in ((describe("llava_next"), "NeVA's media"), ([CROPS], "crop_to_pat")):
        model, processor = datasets.prepared("unused", *overrides)
        with pytest.raises(ConfigError, match=words):
            pack_dataset(model, processor, Path(), "first_fit_shuffle", 0)


def test_a_video_is_refused_by_a_family_that_takes_none():
    library = processor_of(*describe("llava_next")).library(SourceOptions(), Path())
    with pytest.raises(DataError, match="frames as images"):
        library.describe("video", "clip.mkv")


def test_a_worker_decodes_a_clip_whose_size_the_index_has_read():
    """PyAV's shared converter has threads, which a forked worker would wait for without end."""
    write_video("clip.mp4", [noise_image(at, 64, 48) for at in range(4)])
    library = processor_of(*describe("llava_onevision")).library(SourceOptions(), Path())
    item = library.describe("video", "clip.mp4")
    worker = multiprocessing.get_context("fork").Process(target=library.frames, args=(item,))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        worker.start()
    worker.join(30)
    status = worker.exitcode
    worker.kill()
    assert status == 0
