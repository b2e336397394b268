"""Compare a published model in our hands with the same in plain transformers."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.models.weight_list import list_weights
from tests.support import models
from tests.support.ranks import settings
from tests.support.samples import noise_image, write_records, write_video

FRAMES, RATE, TAKEN = 13, 4, [0, 3, 6, 9, 12]  # an odd number is taken
IMAGES = {"wide.png": (83, 37), "tall.png": (41, 70)}


def _chat(*contents):
    def part(item):
        kind = {".png": "image", ".mkv": "video"}.get(Path(item).suffix, "text")
        return {"type": kind, kind: item}

    return [
        {"role": ("user", "assistant")[at % 2], "content": list(map(part, content))}
        for at, content in enumerate(contents)
    ]


CHATS = [
    _chat(["wide.png", "Which side?"], ["The left."], ["And now?"], ["The top."]),
    _chat(["wide.png", "Which colour?"], ["Red."]),  # it shares its start with the first
    _chat(["tall.png", "Which colour?"], ["Blue."]),
    _chat(["First", "tall.png", "then", "wide.png", "Which is red?"], ["Neither."]),
    _chat(["A question without media, and longer than a window."], ["An answer to it."]),
]
VIDEO_CHAT = _chat(["clip.mkv", "What moves?"], ["Fog."])


def write_data(has_video):
    """Write the media and `data.jsonl`, and return its chats."""
    for seed, (name, size) in enumerate(IMAGES.items()):
        noise_image(seed, *size).save(name)
    write_video("clip.mkv", [noise_image(at, 56, 40) for at in range(FRAMES)], RATE, "ffv1")
    chats = [*CHATS, VIDEO_CHAT] if has_video else CHATS
    write_records("data.jsonl", [{"messages": chat} for chat in chats])
    return chats


def overrides(folder, count, *more):
    """One step takes all of `data.jsonl`, and every weight trains."""
    return settings(
        "run",
        "data.jsonl",
        *models.restored(folder),
        *("model.data.image_folder=.", f"model.data.num_frames={len(TAKEN)}"),
        *("model.data.dataloader_type=single", "model.data.conv_template=auto"),
        *(f"model.global_batch_size={count}", "model.encoder_seq_length=2048"),
        *("model.micro_batch_tokens=1024", "trainer.gradient_clip_val=0"),
        *("model.mm_cfg.vision_encoder.freeze=false", "model.moe_aux_loss_coeff=0"),
        *more,
    )


def our_step(overrides):
    """The loss and the gradients of one step, its samples, and the pixels of their media."""
    with models.built(overrides) as (job, runtime, model):
        trainer, batch = models.trainer(job, runtime, model)
        loss = models.train_step(trainer, batch)["loss"]
        gradients = [
            shard
            for parameter, place in model.placements.items()
            if parameter.requires_grad
            for shard in place.shards(parameter.main_grad)
        ]
        part = job.data.corpus.parts[0]
        samples = [part.samples(item)[0] for item in batch.items]
        pixels = [[part.library.load(item) for item in sample.media] for sample in samples]
        return loss, models.portable(gradients), samples, pixels


def skip_if_their_video_is_misplaced(name):
    if name == "qwen2_5_vl" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("before 5.27, transformers gives Qwen2.5-VL's video other positions")


def their_inputs(processor, chat, **options):
    import av

    parts = [part for message in chat for part in message["content"]]
    if images := [Image.open(part["image"]) for part in parts if "image" in part]:
        options["images"] = [images]
    if any("video" in part for part in parts):
        with av.open("clip.mkv") as clip:
            frames = [frame.to_image() for frame in clip.decode(video=0)]
        times = VideoMetadata(FRAMES, RATE, duration=FRAMES / RATE, frames_indices=TAKEN)
        options |= {"videos": [[[frames[at] for at in TAKEN]]], "video_metadata": [times]}
        options["do_sample_frames"] = False
    return processor(text=[processor.apply_chat_template(chat)], return_tensors="pt", **options)


def load_theirs(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model, AutoProcessor.from_pretrained(folder)


def assert_same_inputs(inputs, sample, pixels):
    assert sample.tokens.tolist() == inputs["input_ids"][0].tolist()
    theirs = [value for name, value in inputs.items() if name.startswith("pixel_values")]
    ours = [value for item in pixels for name, value in item.items() if "pixel_values" in name]
    # A processor pads one image's tiles with zeros, to the number of another's.
    found, expected = (np.concatenate([[], *map(np.ravel, side)]) for side in (ours, theirs))
    np.testing.assert_allclose(found[found != 0], expected[expected != 0], atol=1e-5)


def their_loss(model, inputs, samples):
    total = 0
    for given, sample in zip(inputs, samples, strict=True):
        logits, labels = model(**given).logits[0, :-1], torch.tensor(sample.labels[1:])
        total = total + torch.nn.functional.cross_entropy(
            logits, labels, ignore_index=IGNORE_INDEX, reduction="sum"
        )
    return total / sum(sample.target_count for sample in samples)


def their_gradients(model, folder, *more):
    """Save the gradients in the place of the weights, and read them under our names."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    shutil.copytree(folder, "gradients", dirs_exist_ok=True)
    model.save_pretrained("gradients")
    saved = SavedModel.open("gradients", more)
    spec = replace(saved.processor.spec, lora=None)
    shapes = list_weights(spec, Vocabulary(size=spec.decoder.vocab_size)).all()
    return {key: saved.weights.read(key, shape) for key, shape in shapes.items()}


def assert_same_gradients(found, expected):
    """To 1e-4 of each weight's largest gradient."""
    assert found.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    for key, gradient in expected.items():
        error = (found[key] - gradient).abs().max()
        assert error <= 1e-4 * gradient.abs().max() + 1e-7 * largest, (key, error)


def our_logits(location, samples, *more):
    """[tokens - 1, vocabulary] for each sample. It runs as a rank."""
    from nemo_mm.config.data_schema import SourceOptions
    from nemo_mm.data.batches.micro_batch import collate
    from nemo_mm.inference.trained_model import TrainedModel

    with TrainedModel(location, ["trainer.accelerator=cpu", *more]) as model:
        library = model.processor.library(SourceOptions(), Path())
        batches = [collate([(0, replace(one, labels=one.tokens))], 1) for one in samples]
        return [
            model.logits(replace(batch, pixels=list(map(library.load, batch.media)))).numpy()
            for batch in batches
        ]


@torch.no_grad()
def assert_same_logits(found, model, inputs):
    for logits, given in zip(found, inputs, strict=True):
        np.testing.assert_allclose(logits, model(**given).logits[0, :-1], atol=1e-4, rtol=1e-4)
