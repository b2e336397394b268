"""Media blocks, frames, truncation, collators and bin packing against their reference values."""

import random
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config.model_spec import LitaSpec
from nemo_mm.data import knapsack_rows, neva_collate
from nemo_mm.data.conversation import LeftOutError
from nemo_mm.data.media.video import FrameSampling
from nemo_mm.data.packs import algorithms
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.text.render import text_of
from nemo_mm.data.text.time_tokens import Clock
from nemo_mm.data.text.truncation import Supervision, infer_seqlen
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.encoders.lita import pool_video
from nemo_mm.models.encoders.projectors import merge_patches, projector_spec
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.models.family import family_of
from tests.data.test_templates import PICTURE, chat
from tests.support import text
from tests.support.samples import golden, noise_image

MEDIA = golden("neva/media_tokens.json")
CUTS = golden("datasets/truncation.json")


def runs(pairs):
    grouped = groupby((pair for pair in pairs if pair[1]), lambda pair: pair[0])
    return [[name, sum(count for _, count in group)] for name, group in grouped]


def expand(options):
    lita, size = options.get("lita", {}), options["image_size"]
    values = {
        "mm_cfg.vision_encoder.patch_dim": options["patch_dim"],
        "mm_cfg.vision_encoder.crop_size": f"[{size[0]},{size[0]}]",
        "mm_cfg.llm.model_type": options["model_type"],
        **{f"mm_cfg.{name}": options[name] for name in ("mm_mlp_adapter_type", "use_im_start_end")},
        "mm_cfg.use_lita": bool(lita),
        **{f"mm_cfg.lita.{name}": value for name, value in lita.items()},
        "data.num_frames": options.get("num_frames", 1),
    }
    model = text.model_settings(*(f"model.{k}={v}" for k, v in values.items()))
    spec = resolve_model(model)
    media_item = MediaItem(options["media_type"], "a", options.get("num_frames", 1), *size)
    layout = family_of(spec).media_processor(spec, model.data).layout(media_item)
    return layout.num_features, layout.pieces


def as_embedded(stored):
    """NeVA stores this LITA block with its outer tokens in the place of two patches, and its
    model moves them back. We store what is embedded."""
    (start, _), (patch, first), *middle, (_, last), video_end, _ = stored
    return [[start, 1], [patch, first + 1], *middle, [patch, last + 1], video_end]


@pytest.mark.parametrize("case", MEDIA["expansions"])
def test_placeholders_expand(case):
    options = case["settings"]
    if not case["valid"]:
        with pytest.raises(
            ConfigError, match="lita" if "lita" in options else "use_im_start_end=true"
        ):
            expand(options)
        return
    features, block = expand(options)
    is_moved = (
        "im_vid_start_end" in options.get("lita", {}).values() and not options["use_im_start_end"]
    )
    assert (features, sum(piece.repeat for piece in block)) == (
        case["feature_vectors"],
        case["total_tokens"],
    )
    assert runs((p.text, p.repeat) for p in block) == (
        as_embedded(case["runs"]) if is_moved else case["runs"]
    )
    assert (
        runs(("feature" if p.overwritten else p.text, p.repeat) for p in block)
        == case["embedded_runs"]
    )


@pytest.mark.parametrize("case", MEDIA["lita_pooling"])
def test_lita_pooling(case):
    lita = LitaSpec(
        pooling=case["lita_video_arch"], kept_frames=case["sample_frames"], time_tokens=2
    )
    features = 100.0 * torch.arange(case["num_frames"])[:, None] + torch.arange(case["grid"] ** 2)
    order = ("spatial", "temporal") if lita.marks_frames else ("temporal", "spatial")
    assert pool_video(features[..., None], lita)[:, 0].tolist() == case[order[0]] + case[order[1]]


@pytest.mark.parametrize(
    ("way", "case"), [(way, case) for way in ("encode", "decode") for case in MEDIA[f"time_{way}"]]
)
def test_time_tokens(way, case):
    assert (
        getattr(Clock(case["duration"], case["num_time_tokens"]), way)(case["text"])
        == case["output"]
    )


def test_times_keep_the_text_around_them_and_stay_within_the_clip():
    assert (
        Clock(10, 11).encode("At 3s, 4.2 seconds or <99s>; MP3s 3 stars")
        == "At <t3>, <t4> or <t10>; MP3s 3 stars"
    )


@pytest.mark.parametrize("case", MEDIA["sep_image_conv_front"])
def test_sep_image_conv_front(case):
    made = text.processor("v1", "model.data.sep_image_conv_front=true")
    media_item = MediaItem(case["media_type"], "a", case["num_frames"] or 1, 32, 32)
    assert f" USER: {case['output']} ASSISTANT:" in text_of(
        made.render(chat(case["input"], "b"), [media_item])
    )


@pytest.mark.parametrize("case", MEDIA["frame_selection"])
def test_frame_selection(case):
    sampling = FrameSampling(
        num_frames=case["num_frames"], single_frame=case["splice_single_frame"]
    )
    assert sampling.indices(case["video_length"], 0) == case["indices"]


@pytest.mark.parametrize(
    ("frames", "seconds", "count"), [(300, 10.3, 20), (5, 10, 5), (9, 0.2, 1), (9000, 300, 128)]
)
def test_frames_by_rate(frames, seconds, count):
    indices = FrameSampling().indices(frames, seconds)
    assert len(set(indices)) == len(indices) == count and indices[-1] == (frames - 1) * (count > 1)


@pytest.mark.parametrize("case", MEDIA["downsample_order"])
def test_downsample_order(case):
    patches = torch.arange(1, case["grid"] ** 2 + 1)[None, :, None]
    assert (
        merge_patches(patches, case["grid"], projector_spec("mlp_downsample"))[0].tolist()
        == case["output"]
    )


@pytest.mark.parametrize("case", MEDIA["aspect_shapes"])
def test_aspect_shapes(case):
    tower = replace(
        resolve_model(text.model_settings()).tower, image_size=224, short_side=224, patch_dim=14
    )
    resize, size = Resizer(replace(tower, aspect=case["mode"])), (case["width"], case["height"])
    assert resize(noise_image(0, *size), *resize.input_size(*size)).shape == (
        *case["output_shape"][1:],
        3,
    )


@pytest.mark.parametrize(
    ("source", "target", "budget", "new_source", "new_target"),
    [*CUTS["infer_seqlen"], [14, 30, 22, 7, 15]],
)
def test_infer_seqlen(source, target, budget, new_source, new_target):
    assert infer_seqlen(source, target, budget) == (new_source, new_target)


def supervision(case):
    options = dict(case["options"])
    return Supervision(
        limit=options.pop("cutoff_len"), eos_id=case["eos_id"], proportional=True, **options
    )


@pytest.mark.parametrize("case", CUTS["supervised"])
def test_supervised_samples(case):
    tokens = np.array([token for turn in case["turns"] for side in turn for token in side])
    tokens, labels, _ = supervision(case).apply(
        tokens, [(len(s), len(t)) for s, t in case["turns"]]
    )
    assert {"input_ids": tokens.tolist(), "labels": labels.tolist()} == case["expected"]


@pytest.mark.parametrize("case", CUTS["pairwise"])
def test_pairs(case):
    prompt, *answers = (np.array(case[f"{name}_ids"]) for name in ("prompt", "chosen", "rejected"))
    ended = [supervision(case).label_side(ids, [(0, len(ids))], ())[0] for ids in answers]
    prompt, answers = supervision(case).cut_pair(prompt, ended)
    for side, answer in zip(("chosen", "rejected"), answers, strict=True):
        assert [*prompt, *answer] == case["expected"][f"{side}_input_ids"]
        assert [*[-100] * len(prompt), *answer] == case["expected"][f"{side}_labels"]


@pytest.mark.parametrize("mode", ["right", "proportional"])
def test_no_limit_cuts_through_a_picture_or_leaves_nothing_to_learn(mode):
    conversation = chat("x<image>y", "bbb", "zz<image>", "dddddd", images=["a", "b"])
    outcomes = set()
    for limit in range(1, 50):
        made = text.processor(
            "chatml", f"model.data.truncation={mode}", f"model.encoder_seq_length={limit}"
        )
        try:
            sample = made.sample(conversation, [PICTURE] * 2)
        except LeftOutError as error:
            assert f"encoder_seq_length={limit}" in str(error)
            outcomes.add("left out")
            continue
        block = [made.tokenizer.token_id(f"<extra_id_{n}>") for n in (4, 3, 3, 5)]
        assert [
            sample.tokens[span.start :][: span.length].tolist() for span in sample.placeholders
        ] == [block] * 2
        assert sample.length <= limit and sample.target_count
        outcomes.add("cut" if sample.was_cut else "whole")
    assert outcomes == {"left out", "cut", "whole"}


def test_eod_mask_loss():
    kept, masked = (
        text.processor("yi", f"model.data.eod_mask_loss={on}").sample(chat(*"abcd"), [])
        for on in (False, True)
    )
    assert kept.target_count - masked.target_count == 1  # the newline after the first <|im_end|>


def lengths_of(bins, lengths):
    return [[lengths[item] for item in found] for found in bins]


@pytest.mark.parametrize("case", CUTS["knapsack"])
def test_knapsack(case):
    lengths = case["lengths"]
    assert (
        lengths_of(algorithms.pack("greedy_knapsack", lengths, case["capacity"], 0, 1000), lengths)
        == case["bins"]
    )


@pytest.mark.parametrize("case", golden("neva/packed/expected.json")["bin_packing"])
def test_first_fit(case):
    lengths, capacity = case["lengths"], case["max_seq_length"]
    if case["algorithm"] == "first_fit":
        bins = algorithms.first_fit(lengths, capacity, range(len(lengths)))
    else:
        bins = algorithms.pack(case["algorithm"], lengths, capacity, 0, 1000)
    assert lengths_of(bins, lengths) == case["bins"]


@pytest.mark.parametrize(
    "name", ["first_fit_decreasing", "first_fit_shuffle", "shuffle_and_pack", "greedy_knapsack"]
)
def test_no_pack_is_empty_or_too_long(name):
    for seed in range(30):
        rng = random.Random(seed)
        lengths = [rng.randint(1, 20) for _ in range(rng.randrange(60))]
        bins = algorithms.pack(name, lengths, 20, seed, 25)
        assert sorted(item for found in bins for item in found) == list(range(len(lengths)))
        assert all(0 < sum(found) <= 20 for found in lengths_of(bins, lengths))
        assert bins == algorithms.pack(name, lengths, 20, seed, 25)
    with pytest.raises(DataError, match="21 tokens"):
        algorithms.pack(name, [3, 21], 20, 0, 25)


@pytest.mark.parametrize("case", CUTS["packing"])
def test_knapsack_rows(case):
    samples = [
        {
            "input_ids": s["source_ids"] + s["target_ids"],
            "labels": [-100] * len(s["source_ids"]) + s["target_ids"],
        }
        for s in case["samples"]
    ]
    rows = knapsack_rows(samples, pad_id=case["pad_id"], **case["options"])
    assert {name: array.tolist() for name, array in rows.items()} == case["expected"]


@pytest.mark.parametrize(
    "case", golden("neva/collator.json")["cases"], ids=lambda case: case["name"]
)
def test_nevas_collator(case):
    instances = [
        item
        | {
            "media": np.stack(
                [np.full(item["media_shape"][1:], fill) for fill in item["media_fill"]]
            )
        }
        for item in case["instances"]
    ]
    batch = neva_collate(instances, case["settings"]["eod_mask_loss"], case["settings"]["eos_id"])
    expected = case["batch"]
    assert {name: list(tensor.shape) for name, tensor in batch.items()} == expected["shapes"]
    assert {name: str(tensor.dtype)[6:] for name, tensor in batch.items()} == expected["dtypes"]
    for name in batch.keys() - {"media", "attention_mask"}:
        assert batch[name].tolist() == expected[name], name
    assert (batch["media"].flatten(2) == torch.tensor(expected["media_fill"])[..., None]).all()
    ones = torch.ones_like(batch["attention_mask"])
    assert torch.equal(
        batch["attention_mask"],
        ones if expected["attention_mask_pattern"] == "all_ones" else ones.triu(1),
    )
