"""An export answers as its run does, by its card's example, and says what vLLM makes of it."""

import json
import os
import re
import shlex
import stat
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version
from transformers import AutoProcessor, AutoTokenizer

import nemo_mm
from nemo_mm.checkpoint.export import export_model
from nemo_mm.checkpoint.export_description import write_tokenizer
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.data.text.tokenizer_files import from_folder
from nemo_mm.models.family import PLAIN
from tests.models.test_families import NAMES
from tests.models.test_plain_route import setup_of
from tests.support import models, parity, plain_models, tiny_families, vllm_lora
from tests.support.ranks import (
    FROZEN_PROJECTOR,
    FROZEN_TOWER,
    LORA,
    run_alone,
    settings,
    train,
    train_rank,
)
from tests.support.samples import noise_image, write_records

TOKENS = 8
ABOUT_IMAGE = {"prompt": "What is in the image?", "image": "photo.jpg"}
TEXT_ONLY = ("gpt2", "t5")
TARGETS = "model.peft.lora_tuning.target_modules"
FEWER_PIXELS = "model.data.image_max_pixels=1024"
TWO_TILES = ("model.data.do_image_splitting=true", "model.data.image_longest_edge=64")
# With each of these, the base's own processor would give other tokens than the run's.
OTHER_MEDIA = {
    **{name: (FEWER_PIXELS,) for name in NAMES if name.startswith("qwen")},
    "smolvlm": TWO_TILES,
    "idefics3": (FROZEN_PROJECTOR,),  # whole images, though it is published with tiles
    "internvl": ("model.data.max_patches=1",),
    "gemma3": ("model.data.image_do_pan_and_scan=true", "model.data.conv_template=v1"),
    "llava": ("model.data.conv_template=v1", "model.data.image_aspect_ratio=pad"),
    "llava_next": ("model.data.conv_template=v1",),
}


def run_example(folder, tokens=TOKENS):
    """The names that the card's example defines, with its answer cut short."""
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```", Path(folder, "README.md").read_text())
    code = code.replace("max_new_tokens=256", f"max_new_tokens={tokens}")
    code = code.replace("generate(prompt", f"generate(max_new_tokens={tokens}, prompt=prompt")
    code = re.sub("image = .*# or ", "image = ", code) if Path("photo.jpg").exists() else code
    exec(code, names := {})
    return names


def export(folder, location="run", overrides=()):
    return export_model(SavedModel.open(location, overrides), Path(folder), folder == "adapter")


def save(name):
    """Write a tiny model and `data.jsonl`."""
    if name in ("llava", "llama"):
        plain_models.save("gpt2") if name == "llama" else parity.write_data(has_video=False)
        models.save_decoder(name) if name == "llama" else models.save_llava(name)
    else:
        plain_models.save(name)
    write_records("data.jsonl", [json.loads(Path("data.jsonl").read_text().splitlines()[0])])


def _train_and_answer(overrides, folders, question, tokens):
    """What the command says of each export, and the run's answer and logits."""
    nemo_mm.train(overrides)
    said, images = {folder: export(folder) for folder in folders}, question.get("image", ())
    answer = nemo_mm.load("run").generate(question["prompt"], images=images, max_new_tokens=tokens)
    has_logits = images and SavedModel.open("run").processor.spec.family != PLAIN
    logits = models._logits("run", [question], ())[0] if has_logits else None
    if "adapter" in folders:  # we too read it with the run's processor, and not with its base's
        adapted = nemo_mm.load("adapter")
        assert adapted.generate(question["prompt"], images=images, max_new_tokens=tokens) == answer
        if has_logits:
            np.testing.assert_allclose(
                models._logits("adapter", [question], ())[0], logits, atol=1e-4
            )
    return said, answer, logits


def one_step(name, *more):
    return parity.overrides(
        name, 1, *LORA, FROZEN_TOWER, "trainer.max_steps=1", "model.optim.lr=0.02", *more
    )


def assert_cards_answer_as_the_run(overrides, folders, has_image=True, tokens=TOKENS):
    noise_image(7, 600, 260).save("photo.jpg")  # wide enough for tiles and for pan-and-scan
    question = ABOUT_IMAGE if has_image else {"prompt": "Name a round shape."}
    said, ours, logits = run_alone(_train_and_answer, overrides, folders, question, tokens)
    for folder in folders:
        example = run_example(folder, tokens)
        assert ours and example["answer"] == ours
        assert str(Path.cwd()) not in Path(folder, "README.md").read_text()
        if logits is not None:
            found = example["model"](**example["inputs"]).logits[0].detach()
            np.testing.assert_allclose(found, logits, atol=1e-4)
    return said, ours


def vllm_options(said):
    """The options of the printed command by name, or None if there is no command."""
    if not (line := re.search("vllm serve .*", said)):
        assert re.search("vLLM (cannot|does not) serve", said)
        return None
    words = [*shlex.split(line[0])[1:], "--"]
    return {word: words[at + 1] for at, word in enumerate(words[:-1])}


def assert_vllm_takes_it(said):
    options, folder = vllm_options(said), str(Path("adapter").resolve())
    rank, has_flag = int(options["--max-lora-rank"]), "--enable-tower-connector-lora" in options
    assert vllm_lora.objections("adapter", rank, has_flag) == []
    assert options["--lora-modules"] == f"tuned={folder}" and "--enable-lora" in options
    assert options["--tokenizer"] == options["--generation-config"] == folder
    if Path("adapter/processor_config.json").exists():
        # vLLM calls the base's processor, with these options.
        changes = json.loads(options.get("--mm-processor-kwargs", "{}"))
        base, own = map(AutoProcessor.from_pretrained, (options["serve"], "adapter"))
        parity.write_data(has_video=False)
        base.chat_template = own.chat_template
        found = parity.their_inputs(base, parity.CHATS[1], **changes)
        expected = parity.their_inputs(own, parity.CHATS[1])
        assert torch.equal(found["pixel_values"], expected["pixel_values"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_vl", "gemma3", "smolvlm", "idefics3", "llava", "mistral3", *TEXT_ONLY]
)
def test_the_cards_of_an_adapter_and_a_merged_export_answer_as_the_run(name):
    save(name)
    overrides = one_step(name, *OTHER_MEDIA.get(name, ()))
    folders = ["adapter", "merged"] if name in ("llava", *TEXT_ONLY) else ["adapter"]
    said = assert_cards_answer_as_the_run(overrides, folders, name not in TEXT_ONLY)[0]["adapter"]
    assert not Path("adapter/config.json").exists()
    if vllm_options(said):
        assert_vllm_takes_it(said)
    else:
        assert vllm_lora.objections("adapter")
    if name == "smolvlm":  # its projector has trained, and the next case's has not
        assert "export the run merged" in said and FROZEN_PROJECTOR in said
    if name == "idefics3":
        assert vllm_options(said)


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize("name", OTHER_MEDIA)
def test_an_adapter_that_meets_its_bases_processor_brings_a_warning(name, caplog):
    save(name)
    own = [*OTHER_MEDIA[name], "model.data.default_system=Be brief."]
    export("adapter", name, [*LORA, *own])
    on_base = ["model.peft.restore_from_path=adapter"]
    SavedModel.open(name, [*on_base, *own])
    assert "was trained with" not in caplog.text
    SavedModel.open(name, [*on_base, "model.data.do_image_splitting=auto"])
    assert "another chat template" in caplog.text
    assert ("other tiles or image sizes" in caplog.text) == (name != "llava_next")


def test_a_run_that_continues_adapters_warns_of_other_pixels_and_a_merge_keeps_them(caplog):
    save("qwen3_vl")
    run_alone(train_rank, one_step("qwen3_vl", FEWER_PIXELS))
    export("adapter")
    export("merged", "adapter")
    merged, own = (AutoProcessor.from_pretrained(folder) for folder in ("merged", "adapter"))
    assert merged.image_processor.size == own.image_processor.size
    assert merged.image_processor.size["longest_edge"] == 1024
    further = ["model.peft.restore_from_path=run", "exp_manager.explicit_log_dir=further"]
    for more in ([FEWER_PIXELS], []):
        setup_of(one_step("qwen3_vl", *further, *more))
        assert ("was trained with other tiles or image sizes, so" in caplog.text) == (not more)


@pytest.mark.slow_matrix(every=6)
@pytest.mark.parametrize("name", [*(n for n in NAMES if n != "llava_onevision"), "mistral3"])
def test_vllm_takes_an_adapter_on_the_language_model_with_the_runs_pixels(name):
    save(name)
    options = [*LORA, "model.peft.lora_tuning.adapter_dim=20", *OTHER_MEDIA.get(name, ())]
    said = export("adapter", name, options)
    assert vllm_options(said)["--max-lora-rank"] == "32"
    assert_vllm_takes_it(said)


@pytest.mark.parametrize(
    ("name", "option", "reason"),
    [
        ("qwen3_vl", f"{TARGETS}=[all,tower,projector]", None),
        ("gemma3", f"{TARGETS}=[all,tower]", "adapters on the tower"),
        ("llava_onevision", f"{TARGETS}=[all]", "takes no LoRA"),
        ("llama", "model.peft.lora_tuning.adapter_dim=513", "rank of 513"),
    ],
)
def test_the_command_says_why_vllm_would_not_take_an_adapter(name, option, reason):
    save(name)
    said = export("adapter", name, [*LORA, option])
    assert vllm_lora.objections("adapter")
    if reason:
        assert reason in said and "merged" in said and not vllm_options(said)
    else:
        assert_vllm_takes_it(said)


@pytest.mark.slow
def test_an_adapter_with_new_tokens_brings_its_base_and_all_files_follow_the_umask(mixed_data):
    models.save_decoder("llm"), models.save_tower("tower")
    options = [*models.pretrained("llm", "tower"), *LORA, FROZEN_TOWER, "trainer.max_steps=1"]
    overrides = settings("run", mixed_data, *options, "model.data.conv_template=llama_3")
    noise_image(7, 60, 26).save("photo.jpg")
    said, ours, _ = run_alone(
        _under_umask, 0o027, overrides, ["adapter", "merged"], ABOUT_IMAGE, TOKENS
    )
    assert run_example("adapter")["answer"] == ours
    Path("photo.jpg").rename("adapter/photo.jpg")
    assert vllm_options(said["adapter"])["serve"] == str(Path("adapter/base").resolve())
    assert vllm_lora.objections("adapter") == []
    with chdir("adapter"):
        assert run_example(".")["answer"] == ours
    Path("adapter/photo.jpg").unlink()
    tops = [Path(name) for name in ("run", "adapter", "merged")]
    paths = [*tops, *(path for top in tops for path in top.rglob("*"))]
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {path: 0o750 if path.is_dir() else 0o640 for path in paths}


def _under_umask(mask, *arguments):
    os.umask(mask)
    return _train_and_answer(*arguments)


@pytest.mark.slow
def test_the_card_of_a_4_bit_adapter_gives_the_learnt_answer_and_ends_it():
    models.save_decoder("llm", hidden_size=64, intermediate_size=128)
    chat = [("user", "Name a round shape."), ("assistant", "ring")]
    write_records("data.jsonl", [{"messages": [{"role": r, "content": c} for r, c in chat]}])
    overrides = one_step("llm", "model.peft.quantization_bit=4", "trainer.max_steps=30")
    said, ours = assert_cards_answer_as_the_run(overrides, ["adapter", "merged"], False, 32)
    assert ours == "ring"
    assert "quantization_config=BitsAndBytesConfig" in Path("adapter/README.md").read_text()
    assert "in 4 bits, which vLLM" in said["adapter"]


@pytest.mark.slow
def test_the_card_of_a_model_that_only_nemo_mm_loads(mixed_data):
    option = "model.mm_cfg.mm_mlp_adapter_type=mlp_downsample"
    overrides = settings("run", mixed_data, option, "trainer.max_steps=1")
    found, expected = run_alone(_own_answers, overrides)
    assert found == expected != ""


def _own_answers(overrides):
    nemo_mm.train(overrides)
    assert "nemo_mm only" in export("merged")
    example, run = run_example("merged"), nemo_mm.load("run")
    ours = run.generate(example["prompt"], images=[example["image"]], max_new_tokens=TOKENS)
    return example["answer"], ours


def _scores():
    export("merged")
    example = run_example("merged")
    ours = nemo_mm.load("run").score(example["prompt"], "A circle.", images=[example["image"]])
    return example["answer"], ours


@pytest.mark.slow
def test_the_card_of_a_reward_model_scores(question):
    pair = {"image": "photo.png", "prompt": "<image>What?", "chosen": "Red.", "rejected": "Blue."}
    write_records("pairs.jsonl", [pair] * 8)
    options = ("model.objective=reward", "model.data.image_folder=.", "trainer.max_steps=1")
    train("run", "pairs.jsonl", *options)
    found, expected = run_alone(_scores)
    assert found == pytest.approx(expected) and expected["reward"]


def test_a_tokenizer_is_spelt_for_transformers_4_and_reads_back_the_same():
    tokenizer = tiny_families.tokenizer(image_token="<image>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<box>"]})
    write_tokenizer(Path("out"), tokenizer)
    written = json.loads(Path("out/tokenizer_config.json").read_text())
    assert written["extra_special_tokens"] == {"image_token": "<image>"}
    assert written["additional_special_tokens"] == ["<box>"]
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    again = AutoTokenizer.from_pretrained("out")
    assert again.image_token == "<image>"
    if Version(version("transformers")) >= Version("5.27"):  # 5.17 drops the list by itself
        assert again.extra_special_tokens == ["<box>"]
    assert from_folder(Path("out")).extra_special_tokens == ["<box>"]
    assert again.decode(again.encode("<box>"), skip_special_tokens=True) == ""
    assert again.get_vocab() == tokenizer.get_vocab()


def test_an_export_has_its_rope_base_under_the_name_that_transformers_4_reads():
    models.save_decoder("llm", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    export("merged", "llm")
    assert json.loads(Path("merged/config.json").read_text())["rope_theta"] == 500.0
