"""Models go out to transformers and come in from it, without loss."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemo_mm.checkpoint import export
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.data.conversation import Message
from nemo_mm.data.text.jinja_template import jinja_template
from nemo_mm.data.text.render import text_of
from nemo_mm.data.text.templates import BOS, EOS, TEMPLATES
from nemo_mm.errors import ConfigError
from tests.data.test_templates import chat
from tests.models.test_against_transformers import DECODERS
from tests.support import models, text
from tests.support.chats import answer, read, user
from tests.support.commands import nemo_mm
from tests.support.models import assert_same_bits, logits, their_logits
from tests.support.ranks import FROZEN_TOWER, LORA, PP2, TIED, TP2, train

FEW_STEPS = ("trainer.max_steps=2", "model.optim.lr=1e-2")


def write(location, folder="out", **options):
    return export.export_model(SavedModel.open(location), Path(folder), **options)


def tensors(folder):
    return {
        name: t
        for path in Path(folder).glob("*.safetensors")
        for name, t in load_file(path).items()
    }


def assert_close(found, expected, atol=1e-4):
    np.testing.assert_allclose(found, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("name", DECODERS)
def test_a_language_model_goes_in_and_out_bit_for_bit(name, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(export, "FILE_BYTES", 100_000)
    original = models.save_decoder("llm", name.partition("_")[0], **DECODERS[name])
    write("llm")
    assert_same_bits(tensors("out"), tensors("llm"))
    ids = torch.arange(40)[None]
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained("out")(ids).logits, original(ids).logits
    )


@pytest.mark.parametrize(("family", "dtype"), [("clip", torch.float16), ("siglip", torch.bfloat16)])
def test_llava_goes_in_and_out_bit_for_bit(family, dtype, question):
    models.save_llava("llava", family, dtype)
    expected = their_logits("llava", question)
    assert_close(logits("llava", question)[0], expected)
    write("llava")
    found, original = (
        {
            name.replace("vision_model.", ""): (t.dtype, t.tolist())
            for name, t in tensors(folder).items()
        }
        for folder in ("out", "llava")
    )
    assert found == original
    np.testing.assert_array_equal(their_logits("out", question), expected)


RUNS = {
    "v1_pad_tp2_pp2": (
        4,
        TP2,
        PP2,
        "model.data.conv_template=v1",
        "model.data.image_aspect_ratio=pad",
        FROZEN_TOWER,
    ),
    "as_smol": (1, FROZEN_TOWER),
    "sentencepiece_ends": (
        1,
        f"model.tokenizer.model={text.MISTRAL_FILE}",
        "model.data.conv_template=mistral",
        "model.mm_cfg.use_im_start_end=true",
    ),
    "lora_new_tokens": (2, TP2, *LORA, "model.data.conv_template=llama_3"),
}


@pytest.mark.slow_matrix(every=6)
@pytest.mark.parametrize("name", RUNS)
def test_transformers_gives_our_logits_from_raw_messages(name, question, mixed_data):
    models.save_decoder("llm", tie_word_embeddings=name == "as_smol")
    models.save_tower("tower", "siglip" if name == "as_smol" else "clip")
    train(
        "run",
        mixed_data,
        *models.pretrained("llm", "tower"),
        *FEW_STEPS,
        *RUNS[name][1:],
        ranks=RUNS[name][0],
    )
    assert "AutoModelForImageTextToText" in nemo_mm("export", "run", "out").out
    (ours,) = logits("run", question)
    assert_close(their_logits("out", question), ours)
    assert_close(logits("out", question)[0], ours)
    assert (
        str(Path.cwd())
        not in Path("out/README.md").read_text() + Path("out/nemo_mm.json").read_text()
    )


@pytest.mark.parametrize(
    "option", ["model.mm_cfg.mm_mlp_adapter_type=mlp_downsample", "model.activation=gelu"]
)
def test_other_assemblies_load_with_ours(option, question, mixed_data):
    train("run", mixed_data, *FEW_STEPS, option, TIED, "model.data.conv_template=nvgpt")
    assert "nemo_mm only: transformers has no class" in write("run")
    assert_close(logits("out", question)[0], logits("run", question)[0])
    with pytest.raises(ConfigError, match="exists already"):
        write("run")


@pytest.mark.parametrize("start", ["llava", "parts"])
def test_adapters_load_in_peft_and_with_ours(start, question, mixed_data):
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText

    models.save_llava("llava")
    base = (
        models.restored("llava")
        if start == "llava"
        else models.pretrained("llava_llm", "llava_tower")
    )
    train(
        "run",
        mixed_data,
        *base,
        *LORA,
        FROZEN_TOWER,
        *FEW_STEPS,
        "model.peft.lora_tuning.layer_selection=[1,3]",
    )
    write("run", as_adapter=True)
    origin = json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert origin == str(Path("llava" if start == "llava" else "out/base").resolve())
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(origin), "out")
    (ours,) = logits("run", question)
    assert_close(their_logits(origin, question, model), ours)
    assert np.abs(their_logits(origin, question) - ours).max() > 0.01
    again = [
        *LORA,
        "model.peft.lora_tuning.layer_selection=[1,3]",
        "model.peft.restore_from_path=out",
    ]
    assert_close(logits(origin, question, overrides=again)[0], ours)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "interleaved"])
def test_the_exported_chat_template_writes_the_training_text(name):
    made = text.processor(name, "model.data.enable_thinking=false")
    tokenizer = made.tokenizer.pretrained
    source = jinja_template(made.renderer, tokenizer, "<image>", leading_space=False)
    contents = ["<image>\n {{ 'é' }} ", ' "a"\n', "b", "c"][: 2 if name == "plain" else 4]
    for system in ("", "Be {brief}."):
        conversation = chat(*contents)
        conversation.system = system
        messages = (
            [Message("system", system)] * bool(system) + conversation.prompt + conversation.response
        )
        for turns, count in (
            (made.renderer.render(conversation), None),
            (made.renderer.render_prompt(conversation), -1),
        ):
            expected = (
                text_of(turns).replace(BOS, tokenizer.bos_token).replace(EOS, tokenizer.eos_token)
            )
            chats = [{"role": role, "content": content} for role, content, *_ in messages[:count]]
            assert (
                tokenizer.apply_chat_template(chats, chat_template=source, tokenize=False)
                == expected
            )


@pytest.mark.slow_matrix(every=5)
@pytest.mark.parametrize("has_tower", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5_vl", "gemma3", "llava_next", "smolvlm", "phi3"])
def test_an_export_keeps_a_jinja_template_and_its_settings(name, has_tower):
    from transformers import AutoTokenizer

    models.save_llava("llava")
    source = text.package_file("trl", f"chat_templates/{name}.jinja").read_text()
    Path("own.jinja").write_text("{{ mood }}" + source)
    settings = ["conv_template=own.jinja", "default_system=Brief", "chat_template_kwargs.mood=Calm"]
    saved = SavedModel.open(
        "llava" if has_tower else "llava_llm", [f"model.data.{setting}" for setting in settings]
    )
    export.export_model(saved, Path("out"))
    Path("own.jinja").unlink()
    asked = [{"type": "image"}] * has_tower + [{"type": "text", "text": "Why?"}]
    messages = [user(asked), answer([{"type": "text", "text": "So."}]), user(asked[-1:])]
    record = {"messages": [*messages, answer("No.")], "images": ["a.jpg"] * has_tower}
    (expected,) = read(saved.processor, **record).prompts
    assert "Calm" in expected and "Brief" in expected
    assert read(SavedModel.open("out").processor, **record).prompts == [expected]
    theirs = AutoTokenizer.from_pretrained("out")
    written = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ends = (EOS, theirs.eos_token) if has_tower else (EOS, "")
    assert written == expected.removeprefix(BOS).replace(*ends)


def test_smolvlm_follows_its_own_processor_and_exports_as_itself(question):
    models.save_smolvlm("smol")
    expected = their_logits("smol", question, do_image_splitting=False)
    assert_close(logits("smol", question)[0], expected, atol=1e-4)
    write("smol")
    assert_same_bits(tensors("out"), tensors("smol"))
    assert_close(their_logits("out", question), expected, atol=1e-6)


@pytest.mark.slow
def test_the_published_smolvlm(question):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = models.downloaded(name)
    write(name)
    assert_same_bits(tensors("out"), tensors(folder))
    expected = their_logits(folder, question, do_image_splitting=False)
    assert_close(logits(name, question)[0], expected, atol=1e-3)
    assert_close(their_logits("out", question), expected, atol=1e-5)
