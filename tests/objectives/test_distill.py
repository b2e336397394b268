"""Distillation: its loss beside TRL's and transformers', and what must not change it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nemo_mm.config import load_config
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.data.text.tokenizer_files import built_in
from nemo_mm.engine import head
from nemo_mm.engine.distill_head import target_divergences
from nemo_mm.engine.jsd import TeacherTargets
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import UserError
from nemo_mm.objectives import distill_loss
from nemo_mm.planning.known_models import resolve_for_planning
from nemo_mm.planning.search import Cluster, Planner, typical_sample
from nemo_mm.training.setup import check_layout, prepare_setup
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, plain_models, ranks, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import CP2, EP2, EXPERTS, LORA, PP2, SP, TP2, roll_back, train
from tests.support.samples import record, write_records

GOLDEN = json.loads((Path(__file__).parents[1] / "data/post_training.json").read_text())
CASES = pytest.mark.parametrize("case", GOLDEN["gkd"]["cases"], ids=lambda case: case["id"])
KEY = "model.distill.teacher_model_name_or_path"


def taught_by(teacher, *more):
    return ("model.objective=distill", f"{KEY}={teacher}", "model.distill.lmbda=0", *more)


def check_golden(case, dtype, token_losses):
    inputs, expected = case["inputs"], case["expected"]
    student = torch.tensor(inputs["student_logits"], dtype=dtype, requires_grad=True)
    teacher = torch.tensor(inputs["teacher_logits"], dtype=dtype, requires_grad=True)
    losses = token_losses(student, teacher)[torch.tensor(inputs["mask"]).bool()]
    losses.mean().backward()
    found = {"token_losses": losses, "loss": losses.mean(), "grad_student_logits": student.grad}
    for name, value in found.items():
        wanted = torch.tensor(expected[name], dtype=dtype)
        torch.testing.assert_close(value, wanted, rtol=GOLDEN["rtol"], atol=GOLDEN["atol"])
    assert teacher.grad is None


@CASES
def test_the_public_loss_gives_trls_values(case):
    check_golden(case, torch.float64, lambda s, t: distill_loss(s, t, **case["options"]))


@CASES
@pytest.mark.parametrize("chunk_logits", [1, 1 << 26])
def test_the_head_gives_trls_values(case, chunk_logits, monkeypatch):
    """The weight passes the logits through, and adds two likely tokens that must not count."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_logits)
    size = len(case["inputs"]["student_logits"][0])
    weight = torch.cat([torch.eye(size), torch.ones(2, size)])
    alone = SimpleNamespace(size=lambda: 1)
    shard = head.VocabularyShard(first=0, real_rows=size + 2, size=size + 2, group=alone)

    def token_losses(student, teacher):
        targets = TeacherTargets(
            logits=lambda rows: teacher[rows] @ weight.T, common_tokens=size, **case["options"]
        )
        return target_divergences(student, weight, targets, shard)[0]

    check_golden(case, torch.float32, token_losses)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_token_that_both_rule_out_changes_nothing(beta):
    logits = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    student, teacher = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
    losses = distill_loss(student.requires_grad_(), teacher, beta=beta)
    torch.testing.assert_close(losses, distill_loss(*logits, beta=beta))
    assert torch.autograd.grad(losses.sum(), student)[0].isfinite().all()


def test_the_public_loss_names_mistakes():
    with pytest.raises(UserError, match="one shape"):
        distill_loss(torch.zeros(2, 3), torch.zeros(2, 4))
    with pytest.raises(UserError, match="from 0 to 1"):
        distill_loss(torch.zeros(2, 3), torch.zeros(2, 3), beta=2)


def _samples(overrides):
    config, alone = load_config(overrides), Ranks.from_environment()
    part = prepare_setup(config, alone, *check_layout(config, alone)).data.corpus.parts[0]
    return [part.samples(item)[0] for item in range(len(part))]


@pytest.mark.slow_matrix(every=5)
@pytest.mark.parametrize(
    ("family", "route", "beta", "teacher_rows"),
    [
        ("qwen3_vl", "megatron", 0.3, 640),
        ("gemma3", "megatron", 1, 320),
        ("internvl", "megatron", 0, 384),
        ("qwen3_5", "megatron", 0.5, 384),
        ("gemma4", "transformers", 0.3, 640),  # it caps its logits
        ("qwen2_5_vl", "transformers", 0, 320),
    ],
)
def test_a_step_equals_transformers_with_trls_loss(family, route, beta, teacher_rows, monkeypatch):
    """The teacher is wider, and may be deeper or have another number of unused vocab rows."""
    from trl.experimental.gkd import GKDTrainer

    chats = plain_models.save(family)
    larger = {"hidden_size": 96, "num_attention_heads": 6, "vocab_size": teacher_rows}
    if family in ("qwen3_vl", "internvl"):  # others list their layers' kinds
        larger["num_hidden_layers"] = 6
    with monkeypatch.context() as patch:
        for name, value in larger.items():
            patch.setitem(tiny_families.TEXT, name, value)
        tiny_families.save(family, "teacher")
    options = (f"model.distill.beta={beta}", "model.distill.loss_temperature=1.5")
    overrides = parity.overrides(
        family, len(chats), *taught_by("teacher", *options, f"model.route={route}")
    )
    ranks.run_ranks(1, ranks.train_rank, [*overrides, "trainer.max_steps=1"])
    found = read_metrics(Path("run/metrics.jsonl"))[0]

    (student, processor), (teacher, _) = plain_models.load(family), plain_models.load("teacher")
    common, own, theirs = min(teacher_rows, tiny_families.TEXT["vocab_size"]), [], []
    for call in plain_models.their_calls(student, processor, chats, _samples(overrides)):
        is_trained = call.pop("labels")[0, 1:] != IGNORE_INDEX
        own.append(student(**call).logits[0, :-1, :common][is_trained])
        theirs.append(teacher(**call).logits[0, :-1, :common][is_trained].detach())
    own, theirs = torch.cat(own), torch.cat(theirs)
    loss = GKDTrainer.generalized_jsd_loss(own, theirs, beta=beta, temperature=1.5)
    loss.backward()
    norm = torch.nn.utils.get_total_norm(
        [p.grad for p in student.parameters() if p.grad is not None]
    )
    entropy = torch.distributions.Categorical(logits=own / 1.5).entropy().mean()
    assert [found["loss"], found["grad_norm"], found["entropy"]] == pytest.approx(
        [loss.item(), norm.item(), entropy.item()], rel=1e-4
    )


@pytest.fixture(scope="module")
def teachers(mixed_data, tmp_path_factory):
    """Runs that are wider and deeper than the demo's model. The first has its frozen tower."""
    folder = tmp_path_factory.mktemp("teachers")
    shape = ("model.hidden_size=96", "model.num_layers=5", "model.override_vocab_size=700")
    kinds = {"dense": (ranks.FROZEN_TOWER, ranks.TIED), "experts": EXPERTS}
    for name, options in kinds.items():
        train(folder / name, mixed_data, *shape, *options, "trainer.max_steps=1")
    return folder


SHORT = ("trainer.max_steps=3", "model.data.valid_size=4", "model.optim.lr=3e-4")
OWN_ANSWERS = ("model.distill.lmbda=0.5", "model.distill.max_completion_length=6")
VARIANTS = {
    "plain": ("dense",),
    "lora": ("dense", *LORA, ranks.FROZEN_TOWER, "model.distill.beta=1"),
    "teacher_experts": ("experts", ranks.TIED, "model.distill.beta=0"),
    "student_experts": ("dense", *EXPERTS),
    "own_answers": ("dense", *OWN_ANSWERS, "trainer.max_steps=4"),
}
LAYOUTS = {
    "tp2_pp2": (4, TP2, PP2),
    "sp_cp2": (4, TP2, SP, CP2, ranks.RECOMPUTE),
    "interleaved": (2, PP2, ranks.INTERLEAVED),
    # The second rank holds nothing but padding.
    "padded": (2, TP2, "model.make_vocab_size_divisible_by=512"),
    "ep2": (2, EP2, *ranks.OVERLAP),
    "cached": (1, "model.data.feature_cache_gib=1", "model.data.cache_dir=cache"),
}


def figures(metrics):
    names = ("loss", "grad_norm", "entropy", "val_loss", "completions/mean_length")
    return [line[name] for line in metrics for name in names if name in line]


@pytest.fixture(scope="module")
def run(teachers, mixed_data):
    def variant_run(folder, variant, *more, ranks=1):
        teacher, *options = VARIANTS[variant]
        settings = taught_by(teachers / teacher, *SHORT, *options, *more)
        return train(folder, mixed_data, *settings, ranks=ranks)

    return variant_run


@pytest.fixture(scope="module")
def one_process(run, tmp_path_factory):
    runs = {}

    def folder(variant):
        if variant not in runs:
            runs[variant] = tmp_path_factory.mktemp(variant)
            run(runs[variant], variant, "trainer.val_check_interval=2")
        return runs[variant]

    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        *(("plain", layout) for layout in ("tp2_pp2", "sp_cp2")),
        *(("lora", layout) for layout in ("padded", "interleaved", "cached")),
        ("teacher_experts", "ep2"),
        ("student_experts", "ep2"),
        ("own_answers", "tp2_pp2"),
    ],
)
def test_every_layout_gives_the_same_result(variant, layout, run, one_process):
    count, *options = LAYOUTS[layout]
    found = run("run", variant, *options, "trainer.val_check_interval=2", ranks=count)
    expected = read_metrics(one_process(variant) / "metrics.jsonl")
    assert figures(found) == pytest.approx(figures(expected), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "own_answers"])
def test_a_resume_is_exact_and_needs_the_same_teacher(variant, run, one_process, teachers):
    whole = one_process(variant)
    roll_back(whole, 2, "run")
    with pytest.raises(UserError, match="is not the one that"):
        run("run", variant, f"{KEY}={teachers / 'experts'}")
    shutil.copytree(teachers / "dense", "moved")
    run("run", variant, f"{KEY}=moved", "trainer.val_check_interval=2")
    models.assert_same_bits(models.saved_tensors("run"), models.saved_tensors(whole))


def _text_run(*more):
    write_records("text.json", [record("What is it?", "a red ring")] * 8)
    overrides = parity.overrides("student", 8, *taught_by("teacher"), *more)
    chosen = ("model.data.data_path=text.json", "model.data.conv_template=chatml")
    return [*overrides, *chosen, "trainer.max_steps=1"]


def test_tokens_are_compared_and_not_their_number():
    models.save_decoder("student"), models.save_decoder("teacher")
    added = "model.tokenizer.additional_special_tokens=['<new>']"
    said = nemo_mm("train", *_text_run(added)).err
    assert "does not know 1 of the student's tokens, such as <new>" in " ".join(said.split())
    # The weights are the same, so only the new token's vocab row could make a difference.
    assert read_metrics(Path("run/metrics.jsonl"))[0]["loss"] == pytest.approx(0, abs=1e-6)

    built_in(["other", "words"]).save_pretrained("teacher")
    with pytest.raises(UserError, match="another tokenizer than the student: the token 256"):
        ranks.run_ranks(1, ranks.train_rank, _text_run("exp_manager.explicit_log_dir=other"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((f"{KEY}=null",), "needs a teacher"),
        ((f"{KEY}=./nowhere",), KEY),
        (("model.mm_cfg.vision_encoder.patch_dim=16",), "images of the same size"),
        (("model.data.feature_cache_gib=1", ranks.FROZEN_TOWER), "a vision tower of its own"),
    ],
)
def test_mistakes(options, words, mixed_data):
    with pytest.raises(UserError, match=words):
        train("run", mixed_data, *taught_by("builtin:demo", *options))


def test_the_plan_counts_the_teacher(teachers):
    def planner(*more):
        heads = ("model.num_query_groups=4", "trainer.precision=32")
        config = load_config(["+conf=demo", *heads, *more])
        spec = resolve_for_planning(config.model)
        cluster = Cluster(4, 4, 80)
        return Planner.without_data(config, spec, cluster, typical_sample(config, spec, None))

    rows = "model.override_vocab_size=700"
    alone, taught = planner(rows), planner(rows, *taught_by(teachers / "dense"))
    shape = ("model.hidden_size=96", "model.num_layers=5", "model.num_query_groups=2")
    teacher = planner(f"model.restore_from_path={teachers / 'dense'}", *shape, rows)
    (before,), (after,), (own,) = (one.as_configured().memory for one in (alone, taught, teacher))
    assert after.weights == before.weights + own.weights
    assert (after.gradients, after.optimizer) == (before.gradients, before.optimizer)
    assert after.activations > before.activations
    # The teacher has only two key and value heads.
    assert [max(plan.dims.tp for plan in one.fitting()) for one in (alone, taught)] == [4, 2]


@pytest.mark.slow
def test_the_demo_learns():
    nemo_mm(
        "train", "+conf=demo_distill", "trainer.max_steps=80", "exp_manager.explicit_log_dir=run"
    )
    lines = read_metrics(Path("run/metrics.jsonl"))
    assert lines[-1]["val_loss"] < lines[0]["loss"] / 4
    assert any("completions/mean_length" in line for line in lines)
