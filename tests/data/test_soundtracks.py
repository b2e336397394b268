"""With `use_audio_in_video`, a video's sound counts as an audio clip right after it would."""

from pathlib import Path

import av
import numpy as np
import pytest

from tests.support import datasets
from tests.support.commands import nemo_mm
from tests.support.ranks import AUDIO, curve, settings, train
from tests.support.samples import noise_image, record, write_audio, write_records, write_video

HEARS = (*AUDIO, "model.data.use_audio_in_video=true", "model.data.video_folder=clips")
RATE = 16_000


@pytest.fixture(autouse=True)
def _clips():
    """Two seconds with noise, the same noise as a file, and the same frames without it."""
    Path("clips").mkdir()
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (2 * RATE, 1))
    write_audio("sound.wav", sound, RATE)
    frames = [noise_image(at, 32, 32) for at in range(8)]
    write_video("clips/silent.mkv", frames, 4, "ffv1")
    with av.open("clips/loud.mkv", "w") as container, av.open("sound.wav") as wave:
        video, audio = container.add_stream("ffv1", 4), container.add_stream("pcm_s16le", RATE)
        video.codec_context.width = video.codec_context.height = 32
        audio.codec_context.layout = "mono"
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(video.encode(frame))
        for frame in [*wave.decode(audio=0), None]:
            container.mux(audio.encode(frame))


def asked(text, **media):
    return record(f"{text}What is it?", "Noise.", **media)


def loaded(item, *overrides):
    (part,) = datasets.run_data(write_records("a.json", [item]), *overrides).corpus.parts
    (sample,) = part.samples(0)
    return sample.tokens.tolist(), sample.placeholders, list(map(part.library.load, sample.media))


@pytest.mark.parametrize("times", [{}, {"start": 0.5, "end": 1.5}], ids=["whole", "excerpt"])
def test_a_soundtrack_gives_the_tokens_and_features_of_a_clip_after_the_video(times):
    video, audio = (
        {f"{kind}_{end}": at for end, at in times.items()} for kind in ("video", "audio")
    )
    tokens, spans, inputs = loaded(asked("<video>", video="loud.mkv", **video), *HEARS)
    apart = asked("<video><audio>", video="silent.mkv", audio="sound.wav", **video, **audio)
    expected = loaded(apart, *AUDIO, HEARS[-1])
    assert (tokens, spans) == expected[:2]
    for found, wanted in zip(inputs, expected[2], strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_silent_video_is_trained_without_sound_and_reported():
    item = asked("<video>", video="silent.mkv")
    assert loaded(item, *HEARS)[0] == loaded(item, *AUDIO, HEARS[-1])[0]
    output = nemo_mm("data", "check", *settings("run", "a.json", *HEARS))
    assert "Some videos have no sound" in output.out + output.err


def test_data_show_names_a_time_range():
    write_records("a.json", [asked("<video>", video="loud.mkv", video_start=0.5)])
    output = nemo_mm("data", "show", *settings("run", "a.json", *HEARS))
    assert "[audio from 0.5 s to its end" in output.out


def test_a_model_without_an_audio_encoder_is_refused():
    write_records("a.json", [asked("<video>", video="loud.mkv")])
    output = nemo_mm("train", *settings("run", "a.json", *HEARS[-2:]), status=1)
    assert "needs a model with an audio encoder" in output.err


@pytest.mark.slow
def test_a_run_with_soundtracks_equals_one_with_the_sound_apart():
    apart = asked("<video><audio>", video="silent.mkv", audio="sound.wav")
    write_records("apart.json", [apart] * 8)
    write_records("joined.json", [asked("<video>", video="loud.mkv")] * 8)
    expected = train("apart", "apart.json", *AUDIO, HEARS[-1], "trainer.max_steps=2")
    assert curve(train("joined", "joined.json", *HEARS, "trainer.max_steps=2")) == curve(expected)
    nemo_mm("generate", "joined", "--video=clips/loud.mkv", "--prompt=Why?", "--max-new-tokens=2")
