"""A model without a family trains as transformers' own module, and computes what that does."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.config.model_spec import part_of
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, UserError, WeightsError
from nemo_mm.models.family import family_of
from nemo_mm.models.processing import build_processor
from nemo_mm.training.setup import check_layout, prepare_setup
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, plain_models
from tests.support.commands import nemo_mm
from tests.support.ranks import LORA, RECOMPUTE, roll_back, run_ranks, train_rank
from tests.support.samples import write_records

ROUTE = "model.route=transformers"


def prepare(name, *more):
    chats = plain_models.save(name)
    count = sum(len(chat) // 2 for chat in chats) if name == "t5" else len(chats)
    return chats, parity.overrides(name, count, *more)


def setup_of(overrides, processes=1):
    config, ranks = load_config(overrides), Ranks(size=processes, local_size=processes)
    return prepare_setup(config, ranks, *check_layout(config, ranks))


def samples_of(overrides):
    part = setup_of(overrides).data.corpus.parts[0]
    return [part.samples(item)[0] for item in range(len(part))]


def train(overrides, *more, ranks=1, run="run"):
    run_ranks(ranks, train_rank, [*overrides, *more, f"exp_manager.explicit_log_dir={run}"])
    return [line for line in read_metrics(Path(run, "metrics.jsonl")) if "loss" in line]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("gpt2", []),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gemma4", [RECOMPUTE]),  # it needs token types, a stored buffer and capped logits
                ("t5", []),
                ("mistral3", []),  # its images are padded to the sample's largest
                ("qwen3_vl", [ROUTE]),
                ("mixtral", [ROUTE]),
            ]
        ),
    ],
)
def test_loss_and_gradients_equal_transformers(name, more):
    chats, overrides = prepare(name, *more)
    ((loss, gradients, samples, _),) = run_ranks(1, parity.our_step, overrides)
    model, processor = plain_models.load(name)
    calls = plain_models.their_calls(model, processor, chats, samples)
    expected = plain_models.mean_loss(model, calls)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    expected.backward()
    theirs = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
        if "audio" not in name  # it is given no sound, so that encoder stays frozen
    }
    ours = {key.partition(".")[2]: g for key, g in models.whole_tensors([gradients]).items()}
    parity.assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    ("name", "more"), [("gemma4", []), ("t5", []), ("gpt2", []), ("mixtral", [ROUTE])]
)
@pytest.mark.slow
def test_two_ranks_resume_bit_for_bit_and_export_the_same_class(name, more):
    chats, overrides = prepare(name, *more, "trainer.max_steps=3", "trainer.val_check_interval=2")
    if name == "gemma4":  # one rank has an image, and the other only text
        chats = [chats[0], chats[4]]
        write_records("data.jsonl", [{"messages": chat} for chat in chats])
        overrides.append("model.global_batch_size=2")
    metrics = train(overrides, ranks=2)
    train(overrides, ranks=2, run=roll_back("run", 2, "resumed"))
    models.assert_same_bits(models.saved_tensors("resumed"), models.saved_tensors("run"))

    nemo_mm("export", "run/checkpoints/step_00000002", "export")
    samples, losses = samples_of(overrides), []
    loaded = [plain_models.load(folder) for folder in (name, "export")]
    for model, processor in loaded:
        calls = plain_models.their_calls(model, processor, chats, samples)
        losses.append(plain_models.mean_loss(model, calls).item())
    assert list(map(type, loaded[0])) == list(map(type, loaded[1]))
    assert losses == pytest.approx([metrics[0]["loss"], metrics[2]["loss"]], rel=1e-5)
    assert losses[1] < losses[0]
    assert stored_names("export") == stored_names(name)


def stored_names(folder):
    from safetensors import safe_open

    return set(safe_open(f"{folder}/model.safetensors", "pt").keys())


def write_pairs(chats):
    """Return the chats with the chosen answers, and with the rejected ones."""
    wrong = {"role": "assistant", "content": [{"type": "text", "text": "Who knows that?"}]}
    if isinstance(chats[0][0]["content"], str):
        wrong["content"] = "Who knows that?"
    chats = [chat for chat in chats if len(chat) == 2]
    records = [{"prompt": chat[:1], "chosen": chat[1:], "rejected": [wrong]} for chat in chats]
    write_records("pairs.jsonl", records)
    return chats, [[chat[0], wrong] for chat in chats]


def answer_log_probs(folder, chats):
    model, processor = plain_models.load(folder)
    if model.config.is_encoder_decoder:
        calls = plain_models.their_calls(model, processor, chats, None)
    else:
        calls = [dict(parity.their_inputs(processor, chat)) for chat in chats]
        for call, chat in zip(calls, chats, strict=True):
            # The answer has a token for each letter and an EOS. A line end follows it.
            start = -len(chat[1]["content"][0]["text"]) - 2
            call["labels"] = torch.full_like(call["input_ids"], -100)
            call["labels"][0, start:-1] = call["input_ids"][0, start:-1]
    return torch.tensor([-plain_models.summed_loss(model, call).item() for call in calls])


@pytest.mark.parametrize(("name", "more"), [("t5", []), ("mistral3", LORA)])
@pytest.mark.slow
def test_dpo_equals_the_formula_on_transformers_own_losses(name, more):
    chats, overrides = prepare(name, *more, "model.objective=dpo", "model.dpo.beta=0.1")
    sides = write_pairs(chats)
    overrides += ["model.data.data_path=pairs.jsonl", f"model.global_batch_size={len(sides[0])}"]
    metrics = train(overrides, "trainer.max_steps=2", "trainer.val_check_interval=1", ranks=2)
    nemo_mm("export", "run/checkpoints/step_00000001", "export")
    chosen, rejected = (answer_log_probs("export", s) - answer_log_probs(name, s) for s in sides)
    expected = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean().item()
    assert expected < 0.69
    assert [line["loss"] for line in metrics] == pytest.approx([0.693147, expected], rel=1e-4)


@pytest.mark.slow
def test_lora_on_conv1d_layers_merges_transposed_and_loads_in_peft():
    peft = pytest.importorskip("peft")
    chats, overrides = prepare("gpt2", *LORA, "model.parallel_layout=auto", "model.optim.lr=0.02")
    metrics = train(overrides, "trainer.max_steps=2", "trainer.val_check_interval=1")
    nemo_mm("export", "run/checkpoints/step_00000001", "merged")
    nemo_mm("export", "run/checkpoints/step_00000001", "adapter", "--adapter")
    (merged, words), (base, _) = plain_models.load("merged"), plain_models.load("gpt2")
    calls = plain_models.their_calls(merged, words, chats, samples_of(overrides))
    for model in (merged, peft.PeftModel.from_pretrained(base, "adapter")):
        loss = plain_models.mean_loss(model, calls).item()
        assert loss == pytest.approx(metrics[1]["loss"], rel=1e-5)
    again = train(
        overrides, "trainer.max_steps=1", "model.peft.restore_from_path=adapter", run="on"
    )
    assert again[0]["loss"] == pytest.approx(metrics[1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_new_tokens_get_rows_that_a_later_run_and_an_export_keep():
    new = ",".join(f"'<new{at}>'" for at in range(130))  # more than the spare rows
    tokens = f"model.tokenizer.additional_special_tokens=[{new}]"
    chats, overrides = prepare("gpt2", tokens, "model.data.conv_template=chatml")
    metrics = train(overrides, "trainer.max_steps=2", "trainer.val_check_interval=1")
    nemo_mm("export", "run/checkpoints/step_00000001", "export")
    model, words = plain_models.load("export")
    assert len(model.lm_head.weight) == len(words) > 384
    calls = plain_models.their_calls(model, words, chats, samples_of(overrides))
    losses = [plain_models.mean_loss(model, calls).item()]
    for run, start in (("a", "export"), ("b", "run/checkpoints/step_00000001")):
        later = train(overrides, "trainer.max_steps=1", f"model.restore_from_path={start}", run=run)
        losses.append(later[0]["loss"])
    assert losses == pytest.approx([metrics[1]["loss"]] * 3, rel=1e-5)


@pytest.mark.parametrize("name", ["gemma4", "t5"])
@pytest.mark.slow
def test_greedy_answers_equal_transformers(name):
    chats, _ = prepare(name)
    model, processor = plain_models.load(name)
    if name == "t5":
        inputs, words, start = processor("Which colour?", return_tensors="pt"), processor, 1
    else:
        from PIL import Image

        text = processor.apply_chat_template(chats[1][:1], add_generation_prompt=True)
        inputs = processor(text=[text], images=[[Image.open("wide.png")]], return_tensors="pt")
        words, start = processor.tokenizer, inputs["input_ids"].shape[1]
    spare_rows = list(range(len(words), 384))
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False, suppress_tokens=spare_rows)
    image = [] if name == "t5" else ["--image=wide.png"]
    said = nemo_mm("generate", name, "--prompt=Which colour?", *image, "--max-new-tokens=8")
    assert said.out.strip() == words.decode(ids[0, start:]).strip()


@pytest.mark.slow
def test_a_reward_head_reads_the_last_hidden_state():
    chats, overrides = prepare("mistral3", "model.objective=reward", "trainer.max_steps=1")
    chosen, _ = write_pairs(chats)
    reward = ["output_dim=1", "eval_dim=[VQ]", "reward_token=last", "loss_type=bt"]
    train(overrides, "model.data.data_path=pairs.jsonl", *(f"model.reward.{r}" for r in reward))
    nemo_mm("export", "run", "export")
    record = {"image": "wide.png", "prompt": "Which colour?", "response": "Red."}
    write_records("ask.jsonl", [record])
    found = json.loads(nemo_mm("score", "export", "--prompts=ask.jsonl").out)["reward"]
    model = transformers.AutoModelForImageTextToText.from_pretrained("export")
    inputs = parity.their_inputs(transformers.AutoProcessor.from_pretrained("export"), chosen[0])
    at_the_eos = model.model(**inputs).last_hidden_state[0, -2]
    expected = models.saved_tensors("run")["head.weight"] @ at_the_eos
    assert found == pytest.approx(expected.item(), rel=1e-4)


def test_freezing_the_tower_leaves_the_mergers_inside_it_to_the_projector():
    _, overrides = prepare("qwen3_vl", ROUTE)
    spec = resolve_model(load_config(overrides).model)
    for key in family_of(spec).own_weights(spec, 384):
        expected = "projector" if "merger" in key else "tower" if ".visual." in key else "llm"
        assert part_of(key) == expected, key


def test_what_needs_megatrons_layers_is_refused_by_name():
    _, overrides = prepare("gpt2")
    for setting in (
        *(f"model.{kind}_model_parallel_size=2" for kind in ("tensor", "pipeline", "expert")),
        *("model.fp8=true", "model.data.feature_cache_gib=1", "model.data.packed_sequence=true"),
        *("model.optim.overlap_grad_sync=true", "model.hidden_dropout=0.1"),
    ):
        with pytest.raises(ConfigError, match=f"{setting.partition('=')[0]}=.* GPT2LMHeadModel"):
            setup_of([*overrides, setting], processes=2)
    with pytest.raises(ConfigError, match="not supported on Megatron's layers"):
        setup_of([*overrides, "model.route=megatron"])
    with pytest.raises(ConfigError, match=r"new token <\|im_end\|>"):
        setup_of([*overrides, "model.data.conv_template=chatml", "model.mm_cfg.llm.freeze=true"])


def test_a_sample_is_cut_to_the_table_of_positions():
    _, overrides = prepare("gpt2", "model.data.do_image_splitting=auto")
    write_records("data.jsonl", [{"text": "long " * 100}])
    assert [sample.length for sample in samples_of(overrides)] == [256]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "needs remote code"),
        ({"model_type": "pix2struct"}, "encoder-decoder whose encoder does not read text alone"),
        ({"model_type": "vit"}, "no class in which it generates text"),
        (
            {"model_type": "llama", "hidden_act": "tanh"},
            "With model.route=transformers, transformers' own module",
        ),
    ],
)
def test_a_refused_architecture_is_named_with_the_way_out(config, message):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=message):
        resolve_model(load_config(["model.restore_from_path=model"]).model)


def test_inputs_that_differ_from_the_processors_own_are_refused(monkeypatch):
    """This processor marks the text, where `create_mm_token_type_ids` marks the images."""
    _, overrides = prepare("mistral3")
    call = transformers.PixtralProcessor.__call__

    def with_own_types(self, **arguments):
        outputs = call(self, **arguments)
        outputs["token_type_ids"] = (outputs["input_ids"] < 258).long()
        return outputs

    monkeypatch.setattr(transformers.PixtralProcessor, "__call__", with_own_types)
    model = load_config(overrides).model
    with pytest.raises(ConfigError, match="its token_type_ids would differ"):
        build_processor(model, resolve_model(model))


@pytest.mark.slow
def test_a_model_that_would_train_wrongly_in_silence_is_refused():
    with pytest.raises(UserError, match="a token sees the later ones"):
        train(prepare("bert")[1])
    _, overrides = prepare("t5")
    edit_json("t5/config.json", tie_word_embeddings=True, scale_decoder_outputs=True)
    with pytest.raises(WeightsError, match=r"ties lm_head\.weight to shared\.weight"):
        train(overrides, run="tied")
    _, overrides = prepare("gpt2")
    edit_json("gpt2/config.json", n_layer=3)
    with pytest.raises(WeightsError, match="lacks 12 weight"):
        train(overrides, run="deeper")
