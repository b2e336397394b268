"""Transformer Engine's layers against torch's. This proves calls, names and splits, not kernels."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, te, te_extension, tiny_families
from tests.support.commands import run
from tests.support.ranks import (
    EP2,
    EXPERTS,
    FROZEN_LLM,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    RECOMPUTE,
    SP,
    TIED,
    TP2,
    curve,
    roll_back,
    run_ranks,
    settings,
    train,
    train_rank,
)
from tests.support.samples import GOLDEN, write_records

pytestmark = pytest.mark.slow

BF16, FP8, DPO = "trainer.precision=bf16", "model.fp8=true", "model.objective=dpo"
DELAYED = (FP8, "model.fp8_amax_history_len=16")
FULL = "trainer.precision=32"
FUSED = "model.gradient_accumulation_fusion=true"
SHORT = ("trainer.max_steps=3", "exp_manager.create_checkpoint_callback=false")
BIASED = ("model.bias=true", "model.normalization=layernorm1p", "model.activation=squared-relu")
# float32 differs by the order of its sums only. FP8 has three bits after the point.
FLOAT32, ROUNDED, EIGHT_BITS = 1e-5, 0.01, 0.1


def _train_rank(overrides):
    train_rank(overrides)
    return te_extension.CALLS, te_extension.CAST_SCALES


@pytest.fixture(scope="module")
def te_ranks():
    with te.server() as run_ranks:
        yield run_ranks


@pytest.fixture(scope="module")
def with_te(te_ranks):
    """Train as `train` does. Return the curve, and rank 0's kernel calls and FP8 scales."""

    def train_with_te(folder, data, *more, ranks=1):
        overrides = settings(folder, data, "trainer.precision=32", *more)
        calls, scales = te_ranks(ranks, _train_rank, overrides)[0]
        return curve(read_metrics(Path(folder, "metrics.jsonl"))), calls, scales

    return train_with_te


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    curves = {}

    def reference(data, *more):
        if (data, *more) not in curves:
            curves[data, *more] = curve(train(tmp_path_factory.mktemp("torch"), data, *more))
        return curves[data, *more]

    return reference


# What is trained; the ranks and what else only Transformer Engine's run has; the tolerance; and
# a kernel that must have run.
CASES = {
    "dense": ((), (1,), FLOAT32, "generic_gemm"),
    "frozen": ((FROZEN_LLM,), (1, FUSED), FLOAT32, "generic_gemm"),
    "recomputed": ((), (1, FUSED, RECOMPUTE), FLOAT32, "accumulating_gemm"),
    "biased_tp2_sp": (BIASED, (2, TP2, SP), FLOAT32, "layernorm_bwd"),
    "tp2": ((), (2, TP2, FUSED), FLOAT32, "accumulating_gemm"),
    "tied_pp2_interleaved": ((TIED,), (2, PP2, INTERLEAVED, FUSED), FLOAT32, "generic_gemm"),
    "tied_dp2_overlap": (
        (TIED,),
        (2, *OVERLAP, FUSED, "model.optim.overlap_param_sync=true"),
        FLOAT32,
        "accumulating_gemm",
    ),
    "lora_tp2_sp": (LORA, (2, TP2, SP), FLOAT32, "rmsnorm_bwd"),
    "lora_4_bits_experts": (
        (*LORA, *EXPERTS, "model.peft.quantization_bit=4"),
        (1,),
        FLOAT32,
        "rmsnorm_bwd",
    ),
    "dpo": ((DPO,), (1, FUSED), FLOAT32, "generic_gemm"),
    "experts": (EXPERTS, (1,), FLOAT32, "te_general_grouped_gemm"),
    "experts_ep2": (EXPERTS, (2, EP2, FUSED), FLOAT32, "te_general_grouped_gemm"),
    "experts_tp2_sp": (EXPERTS, (2, TP2, SP, FUSED), FLOAT32, "te_general_grouped_gemm"),
    "experts_one_by_one": (EXPERTS, (1, "model.moe_grouped_gemm=false"), FLOAT32, "generic_gemm"),
    "bf16_tp2_sp": ((BF16,), (2, TP2, SP), ROUNDED, "fused_attn_bwd"),
    "fp8": ((BF16,), (1, FP8, FUSED, RECOMPUTE), EIGHT_BITS, "quantize"),
    "fp8_tp2_sp": ((BF16,), (2, FP8, TP2, SP), EIGHT_BITS, "quantize"),
    "fp8_experts": ((BF16, *EXPERTS), (1, FP8), EIGHT_BITS, "split_quantize"),
    "fp8_delayed_pp2": ((BF16,), (2, *DELAYED, PP2), EIGHT_BITS, "quantize"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_follows_torchs_layers(case, with_te, with_torch, mixed_data, pair_data):
    variant, (ranks, *layout), tolerance, kernel = CASES[case]
    data = pair_data if DPO in variant else mixed_data
    found, calls, _ = with_te("run", data, *SHORT, *variant, *layout, ranks=ranks)
    assert found == pytest.approx(with_torch(data, *SHORT, *variant), rel=tolerance)
    assert calls[kernel]


@pytest.mark.parametrize(
    ("family", "shape", "options", "tolerance"),
    [
        ("mixtral", {}, (EP2, "model.moe_aux_loss_coeff=0"), FLOAT32),
        ("qwen3", {}, (TP2, SP), FLOAT32),
        ("mistral", {"sliding_window": 24}, (BF16,), ROUNDED),
    ],
    ids=["mixtral_ep2", "qwen3_tp2_sp", "sliding_window"],
)
def test_pretrained_weights_find_their_places(
    family, shape, options, tolerance, with_te, mixed_data
):
    models.save_decoder("llm", family, **shape)
    options = (*SHORT, *models.pretrained("llm"), *options)
    found, _, _ = with_te("run", mixed_data, *options, ranks=2)
    expected = curve(train("torch", mixed_data, *options, ranks=2))
    assert found == pytest.approx(expected, rel=tolerance)


def _on_two_tensor_ranks(name, *more):
    chats = parity.write_data(has_video=False)
    return parity.overrides(tiny_families.save(name), len(chats), TP2, SP, *more)


def test_delta_nets_and_a_shared_expert_get_the_same_gradients_among_its_layers(te_ranks):
    overrides = _on_two_tensor_ranks("qwen3_5_moe", FULL)
    found, expected = (
        models.whole_tensors([outcome[1] for outcome in runner(2, parity.our_step, overrides)])
        for runner in (te_ranks, run_ranks)
    )
    parity.assert_same_gradients(found, expected)


def test_post_norms_and_two_way_images_work_with_its_attention(te_ranks):
    overrides, curves = _on_two_tensor_ranks("gemma3", BF16, *SHORT), []
    for folder, runner in (("te", te_ranks), ("torch", run_ranks)):
        runner(2, train_rank, [*overrides, f"exp_manager.explicit_log_dir={folder}"])
        curves.append(curve(read_metrics(Path(folder, "metrics.jsonl"))))
    assert curves[0] == pytest.approx(curves[1], rel=ROUNDED)


def _loaded_logits(folder, question):
    found = models._logits(folder, [question], ["model.transformer_engine=true", FULL])
    return found, te_extension.CALLS


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_loaded_model_answers_through_it(family, te_ranks):
    models.save_decoder("llm", family)
    ((found, calls),) = te_ranks(1, _loaded_logits, "llm", {"prompt": "Why?"})
    assert calls
    np.testing.assert_allclose(found, models.logits("llm", {"prompt": "Why?"}), atol=1e-5)


def test_a_run_with_experts_goes_on_from_torchs_layers_and_back(with_te, mixed_data):
    options = (*EXPERTS, "trainer.max_steps=6", "trainer.val_check_interval=2")
    expected = curve(train("whole", mixed_data, *options))
    found, _, _ = with_te(roll_back("whole", 2, "te"), mixed_data, *options, EP2, ranks=2)
    back = curve(train(roll_back("te", 4, "back"), mixed_data, *options))
    assert found == pytest.approx(expected, rel=FLOAT32)
    assert back == pytest.approx(expected, rel=FLOAT32)


def test_a_mixtral_run_of_format_1_resumes(with_te, monkeypatch):
    shutil.copytree(GOLDEN / "formats/1/mixtral", ".", dirs_exist_ok=True)
    for name in ("0.png", "data.json"):
        shutil.copy(GOLDEN / "formats/1" / name, name)
    stored = ("+conf=settings.yaml", "trainer.max_steps=4", "model.global_batch_size=4")
    found, calls, _ = with_te("run", "data.json", *stored)
    assert found == pytest.approx(curve(read_metrics(Path("unbroken.jsonl"))[2:]), rel=1e-4)
    assert calls["te_general_grouped_gemm"]


@pytest.mark.parametrize("recipe", [(FP8,), DELAYED], ids=["tensorwise", "delayed"])
def test_fp8_scores_the_reference_with_scales_and_for_itself(recipe, with_te, pair_data):
    """The weights' values are far below 1, so no scale that follows from them is 1."""
    options = (BF16, DPO, "trainer.max_steps=1", "model.data.cache_dir=cache")
    with_te("bf16", pair_data, *options)
    found, _, scales = with_te("fp8", pair_data, *options, *recipe)
    assert len(list(Path("cache/reference").iterdir())) == 2
    # The policy starts as the reference. Against scores from bf16, the loss would be 2% off.
    assert found[0] == pytest.approx(0.6931, rel=1e-3 if recipe == (FP8,) else 0.05)
    if recipe == (FP8,):
        assert 1.0 not in scales
    else:  # only the pass that warms the scales up, and the first gradients, have none
        assert 0 < scales.count(1.0) < len(scales) / 2


def test_delayed_scales_are_warm_for_a_resumed_step(with_te, mixed_data):
    """With a frozen model and one micro-batch, the casts of a pass are easily told apart."""
    options = (BF16, *DELAYED, "model.micro_batch_tokens=4096")
    with_te("run", mixed_data, *options, "trainer.max_steps=1")
    _, _, scales = with_te("run", mixed_data, *options, "trainer.max_steps=2")
    casts = 4 * 4 * 2  # an input and a weight, for four products in each of four layers
    assert set(scales[:casts]) == {1.0} and 1.0 not in scales[casts : 2 * casts]


def test_fp8_generates_under_tensor_parallelism(with_te):
    """Each new token is one row, but FP8 needs them in eights on every rank."""
    pairs = write_records("a.json", [{"prompt": "Why?", "chosen": "So.", "rejected": "No."}] * 9)
    options = (BF16, FP8, DPO, TP2, SP, "trainer.max_steps=1", "model.data.valid_size=1")
    sampled = ("model.dpo.generate_during_eval=true", "model.dpo.max_length=20")
    with_te("run", pairs, *options, *sampled, ranks=2)
    assert "Policy" in json.loads(Path("run/game_log.jsonl").read_text().splitlines()[0])


def test_the_self_check_takes_the_kernel_that_trains_with_dropout(with_te, mixed_data):
    _, calls, _ = with_te("run", mixed_data, *SHORT, BF16, "model.attention_dropout=0.1")
    assert calls["get_fused_attn_backend"] and not calls["fused_attn_fwd"]


WITH_A_BROKEN_INSTALL = """
import sys
sys.path.append(sys.argv.pop(1))
from nemo_mm.cli import main
from nemo_mm.engine import machine
machine._capability = lambda device: (9, 0)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("choice", "status", "words"),
    [
        ("false", 0, "torch layers"),
        ("auto", 0, "cannot be imported"),
        ("true", 1, "--no-build-isolation"),
    ],
)
def test_a_broken_install_can_be_got_round(choice, status, words, mixed_data):
    """The wheel by itself is one: it raises RuntimeError, which Megatron does not catch."""
    te.require_wheel()
    options = ("trainer.max_steps=1", "trainer.precision=32", f"model.transformer_engine={choice}")
    command = [sys.executable, "-c", WITH_A_BROKEN_INSTALL, te.WHEEL, "train"]
    output = run([*command, *settings("run", mixed_data, *options)])
    assert output.status == status and words in output.err and "Traceback" not in output.err
    assert ("cannot be imported" in output.err) == (choice != "false")


def test_packs_are_written_beside_a_broken_install(mixed_data):
    te.require_wheel()
    command = [sys.executable, "-c", WITH_A_BROKEN_INSTALL, te.WHEEL, "data", "pack", "+conf=demo"]
    output = run([*command, f"model.data.data_path={mixed_data}", "--output-dir=packs"])
    assert output.status == 0 and list(Path("packs").glob("*.idx")), output.err
