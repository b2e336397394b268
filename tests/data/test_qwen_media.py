"""What Qwen's families make of images, videos and boxes. No weights are involved."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
import transformers
from transformers.video_utils import VideoMetadata

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.inspection.excerpts import spans
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import FrameTimes, MediaItem
from nemo_mm.errors import ConfigError, DataError
from tests.support import datasets, models, parity, text, tiny_families
from tests.support.chats import answer, user
from tests.support.samples import GOLDEN, noise_image, write_records, write_video

COUNTS = json.loads((GOLDEN / "families_counts.json").read_text())["families"]
IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def describe(name, tower=None, images=None, videos=None, template=None):
    """Write a model's files other than its weights, and return the overrides that take it."""
    config, processor, image = tiny_families.qwen(name)
    config.vision_config.update(tower or {})
    for part, values in (("image_processor", images), ("video_processor", videos)):
        if values:
            setattr(processor, part, type(getattr(processor, part))(**values))
    processor.chat_template = tiny_families.chat_template(image, image.replace("image", "video"))
    if template:
        processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        path = text.package_file("trl", "chat_templates") / f"{template}.jinja"
        processor.chat_template = path.read_text()
    config.save_pretrained(name)
    processor.save_pretrained(name)
    return [
        *models.restored(name),
        *("model.data.conv_template=auto", "model.data.image_folder=."),
        "model.encoder_seq_length=2048",
    ]


def processor_of(*overrides):
    return datasets.prepared("unused", *overrides)[1]


def samples_of(records, *overrides):
    part = datasets.run_data(write_records("a.jsonl", records), *overrides).corpus.parts[0]
    return [sample for at in range(len(records)) for sample in part.samples(at)]


def described(processor, kind, name):
    library = processor.library(SourceOptions(), Path())
    return library, library.describe(kind, name, ReadStats())


def written(processor, item):
    """The item's text, with the length of each run of features in its place."""
    pieces = processor.media.layout(item).pieces
    return "".join(f"[{piece.repeat}]" if piece.overwritten else piece.text for piece in pieces)


def clip(frames, rate, size=(56, 40)):
    write_video("clip.mkv", [noise_image(at, *size) for at in range(frames)], rate, "ffv1")


@pytest.mark.parametrize("group", [group for group in COUNTS if group.startswith("qwen")])
def test_counts_from_sizes_are_those_of_the_published_processors(group):
    cases = COUNTS[group]
    name = "qwen3_vl" if group.startswith("qwen3") else "qwen2_5_vl"
    tower = {"patch_size": cases["settings"]["patch_size"]}
    for is_capped in (False, True):
        videos = cases.get("video_settings", cases["settings"])
        videos = videos | {"cap_pixels_per_frame": is_capped}
        processor = processor_of(*describe(name, tower, cases["settings"], videos))
        clips = [c for c in cases.get("videos", ()) if c["cap_pixels_per_frame"] == is_capped]
        for case in cases["images"] + [c for c in clips if IS_RECENT or c["frames"] % 2 == 0]:
            assert_counts(processor, case)


def assert_counts(processor, case):
    item = MediaItem("image", None, 1, case["height"], case["width"])
    if frames := case.get("frames"):
        times = FrameTimes(tuple(range(0, 15 * frames, 15)), 15 * frames, frames / 2)
        item = item._replace(kind="video", frames=frames, times=times)
    if "error" in case:
        with pytest.raises(DataError, match=f"refuses this {item.kind} of {case['width']} x"):
            processor.media.encoder_input(item)
        return
    item, grid = processor.media.encoder_input(item), case["grid_thw"]
    runs = [piece.repeat for piece in processor.media.layout(item).pieces if piece.overwritten]
    assert (sum(runs), item.patches) == (case["tokens"], np.prod(grid)), case
    assert item.grid[1:] == (grid[1] // 2, grid[2] // 2) and {*runs} == {np.prod(item.grid)}
    assert case.get("text", "") in written(processor, item)
    if "second_per_grid" in case:
        assert item.time_step == 2 * case["second_per_grid"]


def test_frames_are_not_sampled_twice():
    processor = processor_of(*describe("qwen3_vl"), "model.data.num_frames=16")
    clip(16, 8)  # the video processor would take 4 of these
    library, item = described(processor, "video", "clip.mkv")
    assert written(processor, item).count("seconds") == 8
    assert library.load(item)["video_grid_thw"][0, 0] == 8


def test_by_default_the_frames_are_those_that_the_processor_samples():
    clip(29, 8)
    with av.open("clip.mkv") as file:
        frames = [frame.to_image() for frame in file.decode(video=0)]
    overrides = describe("qwen3_vl")
    chat = [user([{"type": "video", "video": "clip.mkv"}]), answer("Fog.")]
    (sample,) = samples_of([{"messages": chat}], *overrides)
    theirs = transformers.AutoProcessor.from_pretrained("qwen3_vl")
    inputs = theirs(
        text=[theirs.apply_chat_template(chat)],
        videos=[np.stack(frames)],
        video_metadata=[VideoMetadata(29, 8)],
        return_tensors="pt",
    )
    library, item = described(processor_of(*overrides), "video", "clip.mkv")
    assert item.frames == 7
    parity.assert_same_inputs(inputs, sample, [library.load(item)])


def test_times_come_from_the_clips_own_rate_and_not_from_24_frames_a_second():
    clip(10, 2)  # the frames 0, 3, 6 and 9 are at 0, 1.5, 3 and 4.5 seconds
    stamped, stepped = (
        processor_of(*describe(name), "model.data.num_frames=4")
        for name in ("qwen3_vl", "qwen2_5_vl")
    )
    said = written(stamped, described(stamped, "video", "clip.mkv")[1])
    assert said.count("seconds") == 2 and "<0.8 seconds>" in said and "<3.8 seconds>" in said
    # A pair of frames covers 2.5 seconds, and this model counts 2 positions a second.
    assert described(stepped, "video", "clip.mkv")[1].time_step == 5


@pytest.mark.parametrize(
    ("name", "box"), [("qwen2_5_vl", [11, 8, 44, 40]), ("qwen3_vl", [125, 200, 500, 1000])]
)
def test_boxes_are_not_left_in_the_pixels_of_the_original_image(name, box):
    noise_image(0, 200, 100).save("a.png")  # it is resized to 88 x 40
    asked = {"images": ["a.png"], "messages": [user("<image>Where?"), answer("<bbox>")]}
    path = write_records("a.jsonl", [asked | {"objects": {"bbox": [[25, 20, 100, 100]]}}])
    overrides = describe(name)
    assert str(box) in datasets.texts(path, *overrides)[0]
    asked["messages"][1] = answer('[{"bbox_2d": [25, 20, 100, 100]}]')
    warnings = datasets.check(write_records("b.jsonl", [asked]), *overrides)["warnings"]
    assert ("pixels of the resized image" in str(warnings)) == (name == "qwen2_5_vl")


def test_an_image_is_resized_only_once_and_by_the_published_settings():
    images = COUNTS["qwen3_vl and qwen3_5"]["settings"]
    overrides = describe("qwen3_vl", {"patch_size": 16}, images, images)
    image = noise_image(0, 1100, 1000)  # the class's own limit, or ours, would shrink it
    image.save("a.png")
    library, item = described(processor_of(*overrides), "image", "a.png")
    expected = transformers.Qwen2VLImageProcessor(**images)(image)["pixel_values"]
    pixels = library.load(item)["pixel_values"]
    assert item.grid == (1, 31, 34) and np.array_equal(pixels, expected)
    assert pixels.patches.nbytes * 8 == np.asarray(expected).nbytes


def test_a_processor_with_the_patches_of_another_generation_is_refused():
    overrides = describe("qwen3_vl", {"patch_size": 16}, {"merge_size": 2}, {"merge_size": 2})
    with pytest.raises(ConfigError, match="has patch_size=14, but the tower needs 16"):
        processor_of(*overrides)


@pytest.mark.parametrize(
    "tower",
    [
        {"head_dim": 8},
        {"in_channels": 4},
        {"deepstack_visual_indexes": [1, 0]},
        {"deepstack_visual_indexes": [0, 3]},
        {"is_causal": True},
    ],
    ids=str,
)
def test_a_tower_that_would_be_computed_otherwise_is_refused(tower):
    with pytest.raises(ConfigError, match=f"vision_config.{min(tower)}="):
        processor_of(*describe("qwen3_vl", tower))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_the_limit_on_a_video_holds_for_each_frame(name):
    size = {"size": {"shortest_edge": 4096, "longest_edge": 10**6}, "patch_size": 4}
    overrides = [*describe(name, videos=size), "model.data.video_max_pixels=1024"]
    clip(16, 8, (128, 128))
    for frames in (2, 16):
        processor = processor_of(*overrides, f"model.data.num_frames={frames}")
        assert described(processor, "video", "clip.mkv")[1].grid[1:] == (4, 4)
    with pytest.raises(ConfigError, match="video_min_pixels=2048 exceeds"):
        processor_of(*overrides, "model.data.video_min_pixels=2048")


def test_a_built_in_template_gets_the_tokens_around_an_image():
    noise_image(0, 32, 16).save("a.png")
    asked = {"images": ["a.png"], "messages": [user("<image>Why?"), answer("So.")]}
    overrides = [*describe("qwen2_vl"), "model.data.conv_template=chatml"]
    (sample,) = samples_of([asked], *overrides)
    said = processor_of(*overrides).tokenizer.pretrained.decode(sample.tokens)
    assert f"user\n<|vision_start|>{'<|image_pad|>' * 8}<|vision_end|>Why?" in said


@pytest.mark.parametrize(
    ("name", "template"),
    [("qwen2_5_vl", "qwen2_5_vl"), ("qwen3_vl", "qwen3_vl"), ("qwen3_vl", "qwen3_5_think")],
)
def test_the_publishers_templates_give_the_processors_tokens(name, template):
    chats, overrides = parity.write_data(has_video=True), describe(name, template=template)
    samples = samples_of([{"messages": c} for c in chats], *overrides, "model.data.num_frames=5")
    theirs = transformers.AutoProcessor.from_pretrained(name)
    for chat, sample in zip(chats, samples, strict=True):
        assert sample.tokens.tolist() == parity.their_inputs(theirs, chat)["input_ids"][0].tolist()


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink"])
def test_the_empty_thought_of_the_last_turn_does_not_move_what_is_trained(template):
    chat, overrides = parity.write_data(has_video=False)[0], describe("qwen3_vl", template=template)
    (sample,) = samples_of([{"messages": chat}], *overrides)
    parts = spans(sample, processor_of(*overrides).tokenizer)
    first, last = (part.text for part in parts if part.style not in ("plain", "media"))
    # What the generation prompt writes of the thought is not trained, and the rest is.
    rest = "\n</think>\n\n" if template == "qwen3_5_think" else ""
    assert (first, last) == ("The left.<|im_end|>", f"{rest}The top.<|im_end|>")
    assert "".join(part.text for part in parts).count("<think>\n\n</think>") == 1
