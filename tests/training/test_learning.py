"""Tiny models learn tasks that need the order of frames, the time of an event, or the sound."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.data.sources import synthetic
from nemo_mm.data.text.tokenizer_files import from_folder
from tests.support import models, samples
from tests.support.commands import nemo_mm
from tests.support.ranks import AUDIO, FROZEN_TOWER, OVERLAP, SP, TP2, curve, train
from tests.support.samples import noise_image, record, write_audio, write_records

QUIET = ("trainer.accelerator=cpu", "exp_manager.explicit_log_dir=run", "model.data.num_workers=0")
PITCHES = {"red": 300, "green": 700, "blue": 1500, "yellow": 3000}


def exact_match(*more):
    return json.loads(nemo_mm("evaluate", "run", "--json", "--max-new-tokens=3", *more).out)[
        "exact_match"
    ]


def learn(make, count, *options):
    rng = random.Random(0)
    write_records("all.json", [make(rng, number) for number in range(count)])
    data = ("model.data.data_path=all.json", "model.data.valid_size=50")
    nemo_mm("train", "+conf=demo_video", *QUIET, *data, *options)


@pytest.mark.slow
def test_the_order_of_frames():
    nemo_mm("train", "+conf=demo_video", *QUIET)
    assert exact_match() >= 0.9


def flash(rng, number):
    at, colour = rng.randrange(6), rng.choice(list(synthetic.COLOURS))
    frames = [Image.new("RGB", (32, 32), colour if frame == at else "black") for frame in range(6)]
    name = synthetic.write_clip(Path(f"{number}.mp4"), frames, rate=3)
    return record("<video>When is it?", f"<t{at}>", video=name)


@pytest.mark.slow
def test_lita_says_when_an_event_happens():
    learn(
        flash,
        300,
        "model.mm_cfg.use_lita=true",
        "model.data.num_frames=6",
        "model.data.num_time_tokens=6",
        "trainer.max_steps=110",
        "model.optim.lr=2e-3",
        "model.data.conv_template=plain",
        FROZEN_TOWER,
        "model.data.feature_cache_gib=1",
    )
    assert exact_match() >= 0.9
    unseen = flash(random.Random(5), "new")
    seconds = 2 * int(unseen["conversations"][1]["value"][2]) / 5
    assert (
        nemo_mm("generate", "run", "--video=new.mp4", "--prompt=<video>When is it?").out
        == f"<{seconds}>\n"
    )


def tone(rng, number):
    word, rate = rng.choice(list(PITCHES)), rng.choice([8000, 16000, 44100])
    times = np.arange(int(rate * rng.uniform(0.2, 0.5)))[:, None] / rate
    noise = np.random.default_rng(number).normal(0, 0.02, times.shape)
    wave = rng.uniform(0.2, 0.8) * np.sin(2 * np.pi * PITCHES[word] * rng.uniform(0.9, 1.1) * times)
    return record(
        "<audio>Which is it?", word, audio=write_audio(f"{number}.wav", wave + noise, rate).name
    )


@pytest.mark.slow
def test_a_task_that_needs_the_sound():
    learn(
        tone, 250, *AUDIO, "~vision_encoder", "~model.mm_cfg.vision_encoder", "trainer.max_steps=80"
    )
    assert exact_match() >= 0.9 and exact_match("--shuffle-media") < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_pictures_videos_and_sounds_mix_under_any_layout(objective):
    rng = random.Random(0)
    noise_image(0).save("0.png"), flash(rng, 0)
    write_audio("long.wav", np.sin(np.arange(40_000) / 9)[:, None], 16000)
    media = {"image": "0.png", "video": "0.mp4", "audio": "long.wav"}
    records = [
        record(
            "".join(f"<{kind}>" for kind in kinds) + "Why?", **{kind: media[kind] for kind in kinds}
        )
        for kinds in (["audio", "image", "video"], ["audio"], ["video"], [], ["image"], [])
    ]
    for number, item in enumerate(records):
        answers = [{"from": "gpt", "value": word * (number + 1)} for word in ("So.", "No")]
        item |= (
            dict(zip(("chosen", "rejected"), answers, strict=True)) if objective == "dpo" else {}
        )
        item["conversations"] += answers[:1] * (objective == "sft")
    options = (
        *AUDIO,
        f"model.objective={objective}",
        "model.data.num_frames=3",
        "model.global_batch_size=2",
        "model.mm_cfg.vision_encoder.freeze=true",
    )
    expected = curve(train("one", write_records("a.json", records), *options))
    for name, layout in (("dp2", OVERLAP), ("tp2", (TP2, SP))):
        assert curve(train(name, "a.json", *options, *layout, ranks=2)) == pytest.approx(
            expected, rel=1e-4
        )
    asked = [f"--{kind}={name}" for kind, name in media.items()]
    ask = ("--prompt=Why?", "--max-new-tokens=1")
    tokenizer = from_folder(find_checkpoint("one").folder / "tokenizer")
    (with_all,) = models.logits("one", media | {"prompt": "Why?"})
    likeliest = tokenizer.decode(
        [with_all[-1, : len(tokenizer)].argmax()], skip_special_tokens=True
    )
    assert nemo_mm("generate", "one", *asked, *ask).out == f"{likeliest.strip()}\n"
    # Each of the media reaches the model: with other content in one of them, the logits change.
    (
        samples.noise_image(7).save("other.png"),
        samples.write_video("other.mp4", [samples.noise_image(8, 32, 32)] * 3),
    )
    samples.write_audio("other.wav", np.zeros((9000, 1)), 16000)
    others = [
        media | {"prompt": "Why?", kind: f"other{Path(name).suffix}"}
        for kind, name in media.items()
    ]
    for changed in models.logits("one", *others):
        assert np.abs(changed[-1] - with_all[-1]).max() > 1e-4
