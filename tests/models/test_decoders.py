"""The decoders of Qwen-VL, Qwen3.5 and Gemma 3, against transformers run sample by sample."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import IGNORE_INDEX, Sample
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import read_decoder
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    EP2,
    INTERLEAVED,
    PP2,
    RECOMPUTE,
    SP,
    TP2,
    curve,
    run_ranks,
    settings,
    train_rank,
)
from tests.support.samples import write_records

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
DECODERS = {
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 7,
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": True,
        "pad_token_id": None,
        # No two pipeline chunks have the same kinds in the same order.
        "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "full", "sliding")],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        },
    },
    # YaRN must lengthen only the part of a head that rotates.
    "qwen3_5_text": HYBRID | {"rope_parameters": YARN | {"rope_theta": 100.0}},
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
}


def save(name):
    model = models.save_decoder("llm", name, **DECODERS[name])
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):  # else the state fades within a few tokens, and hides a leak
                weight -= 6
    model.save_pretrained("llm")
    return model


def _samples():
    """They are longer than a window and a delta net's chunk, and share starts in both ways."""
    ids = np.random.default_rng(0).integers(0, 340, 400)
    pair = Sample(ids[100:190], np.where(np.arange(90) < 70, IGNORE_INDEX, ids[100:190]))
    tokens = [ids[:80], ids[200:203], np.r_[ids[:30], ids[300:320]]]
    return [*(Sample(some, some) for some in tokens), replace(pair, answer_starts=(70, 81))]


def _step(overrides):
    with models.built(overrides) as (job, runtime, model):
        trainer, batch = models.trainer(job, runtime, model)
        samples = list(enumerate(_samples()))[runtime.dp_rank :: runtime.dims.dp]
        packs = [collate(samples, share_prefixes=True), collate([])]
        loss = models.train_step(trainer, replace(batch, micro_batches=packs))["loss"]
        shards = [
            shard
            for parameter, place in model.placements.items()
            for shard in place.shards(parameter.main_grad)
            if runtime.is_first_replica or ".experts." in shard.key
        ]
        return loss, models.portable(shards)


def assert_equals_transformers(name, data, ranks=1, *layout):
    model, total, count = save(name), 0, 0
    for sample in _samples():
        for rows in sample.sequences():
            ids, labels = torch.tensor(sample.tokens[rows]), torch.tensor(sample.labels[rows])
            logits = model(ids[None], use_cache=False).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
            count += (labels[1:] != IGNORE_INDEX).sum()
    (total / count).backward()
    options = ("trainer.gradient_clip_val=0", "model.moe_aux_loss_coeff=0", *layout)
    overrides = settings("run", data, *models.restored("llm"), *options)
    outcomes = run_ranks(ranks, _step, overrides)
    assert outcomes[-1][0] == pytest.approx((total / count).item(), rel=1e-5)
    found = models.whole_tensors([shards for _, shards in outcomes])
    parity.assert_same_gradients(found, parity.their_gradients(model, "llm"))


@pytest.fixture
def text_data():
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    return write_records("text.jsonl", [{"messages": chat}] * 8)


def test_no_delta_net_state_or_convolution_crosses_from_one_sample_to_the_next(text_data):
    assert_equals_transformers("qwen3_5_text", text_data)


@pytest.mark.slow
def test_the_delta_nets_norm_adds_no_one_and_gets_the_gradient_of_all_ranks_heads(text_data):
    assert_equals_transformers("qwen3_5_text", text_data, 2, TP2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma3_text", (2, PP2, INTERLEAVED)),
        ("gemma3_text", (2, TP2, SP, RECOMPUTE)),
        ("qwen3_5_moe_text", (4, TP2, SP, PP2, RECOMPUTE)),
    ],
    ids=["gemma_interleaved", "gemma_tp2_sp", "qwen3_5_moe_tp2_pp2"],
)
def test_each_stage_knows_its_layers_kinds(name, layout, text_data):
    assert_equals_transformers(name, text_data, *layout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_moe_text", "qwen3_moe"])
def test_a_text_model_exports_as_its_own_class_and_with_its_own_tensors(name):
    model = save(name)
    nemo_mm("export", "llm", "export")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("llm", "export"))
    models.assert_same_bits(
        after, {key.replace(".language_model.", "."): value for key, value in before.items()}
    )
    exported, ids = AutoModelForCausalLM.from_pretrained("export"), torch.arange(40)[None]
    assert exported.config.architectures == [type(model).__name__]
    torch.testing.assert_close(exported(ids).logits, model(ids).logits)


@pytest.mark.slow
def test_transposed_experts_are_read_by_their_shape_and_written_back_so():
    folder = tiny_families.save("qwen3_vl_moe")
    path, key = f"{folder}/model.safetensors", "decoder.layers.1.mlp.experts.2.linear_fc1.weight"
    model, _ = parity.load_theirs(folder)
    experts = {name: w.detach() for name, w in model.named_parameters() if ".experts." in name}
    expected = experts["model.language_model.layers.1.mlp.experts.gate_up_proj"][2]
    for form, turn in {"fused": torch.clone, "transposed": lambda w: w.mT.contiguous()}.items():
        stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
        stored |= {name: turn(weight) for name, weight in experts.items()}
        save_file(stored, path, {"format": "pt"})
        part = SavedModel.open(folder).weights.read(key, (48, 64), (slice(12, 36), slice(0, 32)))
        assert part.equal(expected[12:36, :32])
        nemo_mm("export", folder, form)
        models.assert_same_bits(load_file(f"{form}/model.safetensors"), stored)


def _answers(folder, records):
    from nemo_mm.config.data_schema import SourceOptions
    from nemo_mm.inference.generation import Sampling
    from nemo_mm.inference.prompts import Question, prompt_sample
    from nemo_mm.inference.texts import answer_in_words, load_prompts
    from nemo_mm.inference.trained_model import TrainedModel

    with TrainedModel(folder, ["trainer.accelerator=cpu"]) as model:
        library = model.processor.library(SourceOptions(), Path())
        prompts = [
            prompt_sample(question.conversation(question.text), model.processor, library)
            for question in (Question("test", record) for record in records)
        ]
        sampling = Sampling(max_new_tokens=10)
        loaded = load_prompts(library, prompts)
        texts = [
            one.text for one in answer_in_words(model.rollout, model.processor, loaded, sampling)
        ]
        return texts, model.rollout.complete(loaded, sampling)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_greedy_answers_and_each_steps_probabilities_equal_those_of_transformers(name):
    parity.write_data(has_video=False)
    records = [
        {"image": "wide.png", "prompt": "Which side?"},
        {"prompt": "Why is that so?"},
        {"image": "tall.png", "prompt": "What?"},
    ]
    ((texts, groups),) = run_ranks(1, _answers, tiny_families.save(name), records)
    model, processor = parity.load_theirs(name)
    tokenizer = processor.tokenizer
    for record, text, (found,) in zip(records, texts, groups, strict=True):
        parts = (
            [{"type": "image", "image": Image.open(record["image"])}] if record.get("image") else []
        )
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": [*parts, {"type": "text", "text": record["prompt"]}]}],
            **dict.fromkeys(("add_generation_prompt", "tokenize", "return_dict"), True),
            return_tensors="pt",
        )
        theirs = model.generate(
            **inputs,
            max_new_tokens=10,
            suppress_tokens=list(range(len(tokenizer), 384)),
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = torch.distributions.Categorical(
            logits=torch.cat(theirs.logits)[:, : len(tokenizer)]
        )
        np.testing.assert_allclose(found.log_probs, expected.logits.amax(1), atol=1e-4)
        np.testing.assert_allclose(found.entropies, expected.entropy(), atol=1e-4)
        new = theirs.sequences[0, inputs["input_ids"].shape[1] :]
        assert text == tokenizer.decode(new).removesuffix(tokenizer.eos_token).strip()


def _pairs():
    """Return the overrides for preference pairs about the images."""
    parity.write_data(has_video=False)
    records = [
        {"image": image, "prompt": prompt, "chosen": "The left one.", "rejected": "Neither."}
        for image in parity.IMAGES
        for prompt in ("Which side is brighter?", "Which is red?")
    ]
    write_records("data.jsonl", records)
    return ["model.objective=dpo", "trainer.max_steps=2", "model.optim.lr=1e-3"]


def _curve(run, overrides, ranks=1):
    run_ranks(ranks, train_rank, [*overrides, f"exp_manager.explicit_log_dir={run}"])
    return curve(read_metrics(Path(run, "metrics.jsonl")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("qwen3_vl_moe", (), (EP2, RECOMPUTE, "model.activations_checkpoint_method=block")),
        (
            "qwen3_5_moe",
            ("model.peft.peft_scheme=lora", "model.peft.lora_tuning.target_modules=[all-linear]"),
            (TP2, SP),
        ),
    ],
    ids=["deepstack_ep2", "delta_net_lora_tp2"],
)
def test_dpo_on_two_ranks_follows_one_process(name, options, layout):
    overrides = parity.overrides(tiny_families.save(name), 4, *_pairs(), *options)
    expected = _curve("one", overrides)
    assert _curve("two", [*overrides, *layout], 2) == pytest.approx(expected, rel=1e-4)
    if options:
        _assert_peft_computes_the_same("two", name)


def _assert_peft_computes_the_same(run, base):
    from peft import PeftModel

    nemo_mm("export", run, "adapter", "--adapter")
    model, ids = parity.load_theirs(base)[0], torch.arange(40)[None]
    before, adapted = model(input_ids=ids).logits, PeftModel.from_pretrained(model, "adapter")
    assert (adapted(input_ids=ids).logits - before).abs().max() > 0.01
    (logits,) = run_ranks(1, parity.our_logits, run, [Sample(ids[0].numpy(), ids[0].numpy())])
    parity.assert_same_logits(logits, adapted, [{"input_ids": ids}])


def _values(name, **changes):
    return json.loads(AutoConfig.for_model(name).to_json_string(use_diff=False)) | changes


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2_vl_text", "use_sliding_window", True),
        ("qwen3_vl_text", "attention_bias", True),
        ("qwen3_vl_text", "logit_scale", 0.5),
        ("qwen3_vl_moe_text", "mlp_only_layers", [0]),
        ("qwen3_vl_moe_text", "decoder_sparse_step", 2),
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_5_text", "attn_output_gate", False),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
    ],
)
def test_a_config_value_that_is_not_computed_is_refused_by_name(name, key, value):
    with pytest.raises(ConfigError, match=f"{key}=.*model.route=transformers"):
        read_decoder(_values(name, **{key: value}), "the model")


def test_the_older_spellings_of_published_configs_are_read():
    flat = AutoConfig.for_model(
        "qwen2_vl",
        **{"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2},
        **{"rope_theta": 5e5, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
        **{"sliding_window": 32768, "use_sliding_window": False, "vision_token_id": 151654},
    )
    qwen = read_decoder(flat.text_config.to_dict(), "Qwen2-VL")
    assert (qwen.rotary_base, qwen.mrope_section, qwen.sliding_window) == (5e5, [16, 24, 24], None)
    older = {"rope_local_base_freq": 2e4, "sliding_window_pattern": 2, "sliding_window": 512}
    older |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "torch_dtype": "bfloat16"}
    gemma = read_decoder({"model_type": "gemma3_text", **older}, "Gemma 3")
    assert (gemma.sliding_rotary_base, gemma.rope_scaling["factor"]) == (2e4, 8)
    assert [gemma.window_of(layer) for layer in range(3)] == [512, None, 512]


def test_deepstack_gets_its_layers_in_the_first_chunk_or_the_layout_is_refused():
    decoder = read_decoder(_values("qwen3_vl_text", num_hidden_layers=5), "the model")
    decoder = replace(decoder, deepstack_layers=3)
    assert ParallelDims(pp=2).split_layers(5, 10, 0, decoder.deepstack_layers) == [3, 2]
    for dims, layers in ((ParallelDims(pp=2), [2, 3]), (ParallelDims(pp=2, vpp=2), None)):
        with pytest.raises(ConfigError, match=r"DeepStack.*pipeline_layers"):
            dims.fitted_to(decoder, layers)
