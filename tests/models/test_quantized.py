"""Quantised bases compute what bitsandbytes, transformers and PEFT do, in every layout."""

import json
import re
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_mm.checkpoint.export import export_model
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.config import load_config
from nemo_mm.engine.quantization import bitsandbytes, quantizer_for
from nemo_mm.engine.quantized_weight import QuantizedWeight
from nemo_mm.engine.shards import place
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, plain_models, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    EP2,
    EXPERTS,
    LORA,
    PP2,
    RECOMPUTE,
    SP,
    TP2,
    curve,
    roll_back,
    run_ranks,
    settings,
    train,
    train_rank,
)
from tests.support.samples import write_records

BITS = "model.peft.quantization_bit"
FOUR, EIGHT = ((*LORA, f"{BITS}={bits}", "model.optim.lr=1e-2") for bits in (4, 8))
SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def their_rounding(weight, bits):
    functional = bitsandbytes()
    if bits == 8:
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(weight)[:2])
    return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))


def their_quantized(folder, auto_class="AutoModelForCausalLM", **options):
    bitsandbytes()
    config = transformers.BitsAndBytesConfig(**options)
    return getattr(transformers, auto_class).from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def exported(saved):
    """The weights of a merged export, as transformers loads them."""
    shutil.rmtree("out", ignore_errors=True)
    export_model(saved, Path("out"))
    assert "quantization_config" not in Path("out/config.json").read_text()
    return plain_models.load("out")[0].state_dict()


def write_chats():
    chats = [[("user", f"Why {n}?"), ("assistant", "Because " * n)] for n in range(1, 9)]
    records = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    return write_records("chats.jsonl", records)


def rounded(values, bits, columns):
    quantizer = quantizer_for(bits, values.shape[-1])
    quantized = quantizer.quantize(values[..., quantizer.needed(columns)], columns)
    assert quantized.codes[0].nbytes + quantized.scales[0].nbytes == quantizer.row_bytes(columns)
    return quantizer.dequantize(quantized, columns, torch.float32)


@pytest.mark.parametrize("bits", [4, 8])
def test_any_columns_get_the_values_that_bitsandbytes_gives_the_whole_weight(bits):
    rng = np.random.default_rng(0)
    for width in (64, 576, 96, 37):
        values = torch.tensor(rng.normal(size=(9, width)), dtype=torch.float32)
        whole = rounded(values, bits, slice(0, width))
        padded = torch.nn.functional.pad(values, (0, -width % 64))
        torch.testing.assert_close(whole, their_rounding(padded, bits)[:, :width])
        for _ in range(20):
            columns = slice(*sorted(map(int, rng.choice(width + 1, 2, replace=False))))
            assert rounded(values, bits, columns).equal(whole[:, columns])
    assert not rounded(torch.zeros(2, 64), bits, slice(0, 64)).any()


class Allocations(TorchDispatchMode):
    """This finds the peak of the bytes in live tensors that were made under it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if QuantizedWeight in types:
            return NotImplemented
        result = operation(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_cpu and not operation.is_view:
            storage = result.untyped_storage()
            if storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def quantized_weight(values, bits, is_transposed=False):
    placement = place("weight", values.shape, None, 0, 1)
    weight = QuantizedWeight.empty(values, placement, bits, is_transposed, "cpu")
    (shard,) = weight.quantized_shards(placement)
    quantizer = quantizer_for(bits, shard.whole_shape[-1])
    found = quantizer.quantize(values.T if is_transposed else values, shard.slices[-1])
    for target, source in zip(shard.data, found, strict=True):
        target.copy_(source)
    return weight


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_acts_as_its_values_and_the_backward_pass_keeps_only_its_codes(bits):
    torch.manual_seed(0)
    values, hidden = torch.randn(3, 256, 128) / 16, torch.randn(2, 128, requires_grad=True)
    dense = their_rounding(values.flatten(0, 1), bits).view_as(values)
    experts = quantized_weight(values, bits)
    turned = quantized_weight(values[0].T.contiguous(), bits, is_transposed=True)
    with Allocations() as allocations:
        found = torch.nn.functional.linear(hidden, experts[1]) + hidden @ turned
    assert max(allocations.live.values()) == found.nbytes
    assert values[0].nbytes < allocations.peak < values.nbytes  # only one expert is dequantised
    expected = hidden @ (dense[1] + dense[0]).T
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y, hidden, expected.detach()) for y in (found, expected))
    torch.testing.assert_close(*gradients)
    with torch.inference_mode():
        torch.testing.assert_close(experts.mT[1:, 5:9] + 0, dense.mT[1:, 5:9])
    with pytest.raises(RuntimeError, match="cannot change"):
        experts.zero_()


def _bytes_while_loading(overrides):
    from nemo_mm.planning.memory import MemoryEstimator

    with Allocations() as allocations, models.built(overrides) as (job, _, model):
        estimator = MemoryEstimator(job.spec, job.vocabulary, job.config.model, 4, on_gpu=False)
        planned = estimator._without_activations(job.dims, job.layers, 0).weights
        held = sum(parameter.nbytes for parameter in model.placements)
        return 4 * model.count_parameters()["llm", False], allocations.peak, held, planned


@pytest.mark.parametrize("route", ["megatron", "transformers"])
def test_the_dense_model_is_never_allocated_and_the_plan_counts_the_codes(route):
    models.save_decoder("llm", hidden_size=128, intermediate_size=512, num_hidden_layers=12)
    overrides = settings("run", write_chats(), *models.restored("llm"), *FOUR)
    ((dense, peak, held, planned),) = run_ranks(
        1, _bytes_while_loading, [*overrides, f"model.route={route}"]
    )
    assert planned == held < dense / 4
    assert held < peak < dense / 2


def test_a_run_and_its_exports_equal_peft_on_transformers_in_4_bits():
    from peft import PeftModel

    models.save_decoder("llm", **SHAPE)
    data, base = write_chats(), models.restored("llm")
    targets = "model.peft.lora_tuning.target_modules=[all-linear]"
    train("run", data, *base, *FOUR, targets, TP2, "trainer.max_steps=2", ranks=2)
    assert not any("linear_qkv.weight" in key for key in models.saved_tensors("run"))
    said = export_model(SavedModel.open("run"), Path("adapter"), as_adapter=True)
    expression = re.search(r"BitsAndBytesConfig\(.*?\)", said)[0]
    assert expression in Path("adapter/README.md").read_text()
    quantized = their_quantized("llm", **eval(expression, {"BitsAndBytesConfig": dict}))
    # In evaluation mode, some CPUs would take a kernel of bitsandbytes that computes in bf16.
    theirs = PeftModel.from_pretrained(quantized, "adapter", is_trainable=True).train()

    # The adapter brings the bits, and one more step from it has PEFT's loss and gradients.
    again = settings("again", data, *base, "model.peft.restore_from_path=adapter")
    ((loss, gradients, samples, _),) = run_ranks(
        1, parity.our_step, [*again, "trainer.gradient_clip_val=0"]
    )
    calls = plain_models.their_calls(theirs, None, samples, samples)
    their_loss = plain_models.mean_loss(theirs, calls)
    their_loss.backward()
    assert loss == pytest.approx(their_loss.item(), rel=1e-5)
    expected = torch.cat([p.grad.flatten() for p in theirs.parameters() if p.requires_grad])
    found = torch.cat([t.flatten() for t in models.whole_tensors([gradients]).values()])
    torch.testing.assert_close(found.sort().values, expected.sort().values, atol=1e-6, rtol=1e-4)

    exported(SavedModel.open("run"))
    (logits,) = run_ranks(1, parity.our_logits, "run", samples)
    parity.assert_same_logits(logits, theirs, calls)
    parity.assert_same_logits(logits, plain_models.load("out")[0], calls)
    dense = PeftModel.from_pretrained(plain_models.load("llm")[0], "adapter")
    with pytest.raises(AssertionError):
        parity.assert_same_logits(logits, dense, calls)
    with pytest.raises(ConfigError, match="is fixed for the run"):
        SavedModel.open("run", [f"{BITS}=8"])


@pytest.mark.slow
def test_an_adapters_note_quantises_what_training_did_and_leaves_the_tower():
    """The adapters start at zero, so the merged export is the quantised base."""
    tiny_families.save("qwen3_vl")
    saved = SavedModel.open("qwen3_vl", FOUR)
    said = export_model(saved, Path("adapter"), as_adapter=True)
    assert "lets blocks span two rows" in said  # its MLP is 96 wide
    options = eval(re.search(r"BitsAndBytesConfig\(.*?\)", said)[0], {"BitsAndBytesConfig": dict})
    theirs = their_quantized("qwen3_vl", "AutoModelForImageTextToText", **options)
    ours, expected = exported(saved), theirs.dequantize(torch.float32).state_dict()
    differing = {name.split(".")[-2] for name in ours if not ours[name].equal(expected[name])}
    assert differing == {"down_proj"}


def saved_codes(run):
    tensors = models.saved_tensors(run)
    return {key: tensors[key] for key in tensors if key.endswith(("codes", "scales"))}


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        (FOUR, (4, TP2, PP2)),
        ((*EIGHT, "model.objective=dpo"), (2, TP2, SP, RECOMPUTE)),
        ((*FOUR, *EXPERTS, "model.ffn_hidden_size=96", "model.objective=reward"), (4, TP2, EP2)),
        ((*FOUR, *EXPERTS, "model.moe_grouped_gemm=false"), (2, EP2)),
    ],
    ids=["tp2_pp2", "dpo_8_bits", "reward_grouped_experts", "experts_one_by_one"],
)
def test_no_layout_changes_the_result_and_a_run_resumes(variant, layout, mixed_data, pair_data):
    """The base is random, so checkpoints hold its codes. Under TP2, ranks cut its blocks."""
    data = pair_data if any("objective" in option for option in variant) else mixed_data
    saving = "exp_manager.checkpoint_callback_params"
    options = (*variant, "trainer.max_steps=3", "model.num_layers=2", "model.optim.lr=1e-3")
    options += (f"{saving}.every_n_train_steps=1", f"{saving}.save_top_k=-1")
    alone = train("alone", data, *options)
    parallel = train("parallel", data, *options, *layout[1:], ranks=layout[0])
    assert curve(parallel) == pytest.approx(curve(alone), rel=1e-4)
    if "model.objective=dpo" in variant:  # the reference is the quantised base
        assert alone[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert saved_codes("alone")
    models.assert_same_bits(saved_codes("parallel"), saved_codes("alone"))
    assert curve(train(roll_back("alone", 1, "resumed"), data, *options)) == curve(alone)
    with pytest.raises(ConfigError, match=r"quantization_bit was \d and is \d"):
        train("resumed", data, *options, f"{BITS}={4 if EIGHT[-2] in variant else 8}")


PUBLISHED = {
    "nf4": NF4,
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "double": NF4 | {"bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def publish(source, kind):
    """Write a checkpoint of bitsandbytes, and return its weights as transformers dequantises."""
    model = their_quantized(source, **PUBLISHED[kind])
    shutil.copytree(source, "published", ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained("published")
    return model.dequantize(torch.float32).state_dict()


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_checkpoint_loads_and_is_not_rounded_twice(kind):
    models.save_decoder("llm", **SHAPE)
    expected = publish("llm", kind)
    torch.testing.assert_close(exported(SavedModel.open("published")), expected)
    if kind != "fp4":
        again = SavedModel.open("published", EIGHT if kind == "int8" else FOUR)
        torch.testing.assert_close(exported(again), expected)


def test_a_published_checkpoint_loads_on_the_plain_route():
    """GPT-2's weights are [inputs, outputs], and bitsandbytes stores them the other way round."""
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, **plain_models.IDS)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    tiny_families.tokenizer().save_pretrained("gpt2")
    expected = {
        name: tensor.T if re.search(r"\.c_\w+\.weight", name) else tensor
        for name, tensor in publish("gpt2", "nf4").items()
    }
    torch.testing.assert_close(exported(SavedModel.open("published")), expected)
    torch.testing.assert_close(exported(SavedModel.open("gpt2", FOUR)), expected)


@pytest.mark.parametrize(
    ("kind", "ending", "cause"),
    [
        ("nf4", "weight.absmax", "too few"),
        ("nf4", "weight", "too few"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", ""),
        ("int8", "SCB", "one scale for each row"),
    ],
)
def test_a_damaged_published_weight_is_named(kind, ending, cause):
    models.save_decoder("llm", **SHAPE)
    publish("llm", kind)
    tensors, name = load_file("published/model.safetensors"), "model.layers.1.mlp.up_proj"
    tensors[f"{name}.{ending}"] = tensors[f"{name}.{ending}"][:-2].clone()
    save_file(tensors, "published/model.safetensors")
    with pytest.raises(WeightsError, match=f"quantised weight {name}.weight in .*{cause}"):
        exported(SavedModel.open("published"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl_moe", "gpt2", "mixtral", "t5"])
def test_a_family_trains_and_its_merged_export_is_the_trained_model(name):
    """The last three take the plain route."""
    chats, is_plain = plain_models.save(name), not name.startswith("qwen")
    count = sum(len(chat) // 2 for chat in chats) if name == "t5" else len(chats)
    overrides = parity.overrides(name, count, *FOUR, "trainer.max_steps=2")
    overrides += ["model.mm_cfg.vision_encoder.freeze=true", "model.optim.lr=2e-3"]
    overrides += ["model.route=transformers", RECOMPUTE] if is_plain else []
    run_ranks(1 if is_plain else 2, train_rank, overrides if is_plain else [*overrides, TP2])
    first, last = (line["loss"] for line in read_metrics(Path("run/metrics.jsonl")))
    assert last < first
    nemo_mm("export", "run", "merged")
    onward = [*overrides, "exp_manager.explicit_log_dir=on", "model.peft.restore_from_path=run"]
    ((loss, _, samples, _),) = run_ranks(1, parity.our_step, onward)
    model, processor = plain_models.load("merged")
    calls = plain_models.their_calls(model, processor, chats, samples)
    assert loss == pytest.approx(plain_models.mean_loss(model, calls).item(), rel=1e-4)
    # A run that starts from this one gets the same weights.
    restored = SavedModel.of(load_config(["model.restore_from_path=run"]))
    torch.testing.assert_close(exported(restored), model.state_dict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{BITS}=4"], "needs LoRA"),
        ([*LORA, f"{BITS}=3"], "4 or 8"),
        (["model.load_in_4bit=true"], BITS),
        (["quant_bits=4"], BITS),
        (["quantization_bit=4"], BITS),
        (["model.peft.bnb_4bit_quant_type=nf4"], BITS),
    ],
)
def test_a_mistake_names_the_way_out(overrides, message):
    with pytest.raises(ConfigError, match=message):
        resolve_model(load_config(["+conf=demo", *overrides]).model)


def test_without_the_extra_it_is_named_and_8_bits_do_without(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ConfigError, match=r"nemo-mm\[bitsandbytes\]"):
        resolve_model(load_config(["+conf=demo_qlora"]).model)
    assert resolve_model(load_config(["+conf=demo_qlora", f"{BITS}=8"]).model).quantization_bit == 8


def test_another_tools_quantised_checkpoint_is_refused():
    models.save_decoder("llm")
    config = json.loads(Path("llm/config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    Path("llm/config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="not by bitsandbytes"):
        SavedModel.open("llm")
