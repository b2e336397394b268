"""`model.parallel_layout=auto`: what the planner chooses, and that a run follows it."""

from pathlib import Path

import pytest
import yaml

from nemo_mm.config import load_config
from nemo_mm.errors import ConfigError
from nemo_mm.planning.known_models import resolve_for_planning
from nemo_mm.planning.search import Cluster, Planner, typical_sample
from nemo_mm.utils.files import read_metrics
from tests.support.commands import said, start_training
from tests.support.ranks import Group, curve, settings, train, train_rank

AUTO = "model.parallel_layout=auto"
RECIPES = ("llava_7b_pretrain", "llava_7b_finetune", "llava_7b_lora")


def chosen(recipe, *overrides, gpus=8, memory=80):
    config = load_config([f"+conf={recipe}", *overrides])
    spec = resolve_for_planning(config.model)
    sample = typical_sample(config, spec, None)
    cluster = Cluster(gpus, 8, memory)
    return Planner.without_data(config, spec, cluster, sample).as_configured()


@pytest.mark.parametrize("recipe", RECIPES)
def test_llava_7b_needs_no_tensor_parallelism_on_80_gb_and_fits_on_40(recipe):
    plan = chosen(recipe, memory=79.1)  # what CUDA reports for an A100 or an H100 of "80 GB"
    assert str(plan.dims) == "TP1 x PP1 x DP8" and "recomputed" not in str(plan)
    assert chosen(recipe, memory=39.3).peak_gib < 0.9 * 39.3


@pytest.mark.parametrize(
    ("recipe", "gpus"),
    [("llava_13b_finetune", 8), ("llama3_8b_finetune", 8), ("mixtral_8x7b", 32), ("yi_34b", 16)],
)
def test_the_larger_recipes_fit(recipe, gpus):
    assert chosen(recipe, gpus=gpus).peak_gib <= 72


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tensor_model_parallel_size", 4),
        ("tensor_model_parallel_size", 1),
        ("pipeline_model_parallel_size", 1),
        ("micro_batch_tokens", 3000),
        ("sequence_parallel", False),
        ("activations_checkpoint_granularity", "full"),
    ],
)
def test_a_given_size_wins_even_if_it_is_the_default(key, value):
    """Left to itself, the planner takes TP2+SP x PP2 on these cards."""
    plan = chosen("llava_7b_finetune", f"model.{key}={value}", memory=40)
    assert getattr(plan.model, key) == value and plan.peak_gib <= 36
    Path("own.yaml").write_text(f"defaults: [llava_7b_finetune, _self_]\nmodel: {{{key}: {value}}}")
    assert chosen("own.yaml", memory=40) == plan
    assert chosen("own.yaml", f"~model.{key}", memory=40) == chosen("llava_7b_finetune", memory=40)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("llava_7b_finetune", ["model.fp8=true"]),
        ("llava_7b_lora", ["model.objective=dpo", "model.dpo.ref_model=other"]),
    ],
    ids=["fp8", "reference"],
)
def test_further_copies_of_the_weights_are_counted(recipe, options):
    """Either is two more bytes for nearly each of the 7 billion parameters."""
    whole = ("model.parallel_layout=manual", "model.micro_batch_tokens=4096")
    more = chosen(recipe, *whole, *options).peak_gib - chosen(recipe, *whole).peak_gib
    assert 12 < more < 14


def test_settings_that_imply_a_pipeline_get_one():
    assert chosen("yi_34b", "model.pipeline_layers=[28,32]", gpus=16).dims.pp == 2
    assert chosen("mistral_7b", "model.virtual_pipeline_model_parallel_size=2").dims.vpp == 2


def test_the_overrides_give_the_same_plan():
    plan = chosen("mixtral_8x7b", gpus=32)
    assert chosen("mixtral_8x7b", *plan.overrides(), gpus=32, memory=1).memory == plan.memory


def test_a_run_says_and_records_its_choice_and_gives_the_same_result(mixed_data):
    overrides = settings("run", mixed_data, AUTO, "~model.micro_batch_tokens")
    assert start_training(2, overrides).outcomes() == [0, 0]
    recorded = yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    assert said().count("Planner    chose") == 1
    assert f"model.micro_batch_tokens={recorded['micro_batch_tokens']} " in said()
    found = curve(read_metrics(Path("run/metrics.jsonl")))
    assert found == pytest.approx(curve(train("one", mixed_data)), rel=1e-4)


def _train_on_devices_of(mebibytes, overrides):
    from nemo_mm.engine.machine import Machine

    Machine.memory_gib = lambda machine, ranks: mebibytes[ranks.rank] / 1024
    return train_rank(overrides)


def test_the_smallest_device_decides_for_all(mixed_data):
    """With 4 MB of weights, gradients and moments, no whole copy fits the second one."""
    overrides = settings("run", mixed_data, AUTO, "trainer.max_steps=1")
    assert Group(2, _train_on_devices_of, [1000, 4], overrides).outcomes() == ["done"] * 2
    recorded = yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    assert recorded["tensor_model_parallel_size"] * recorded["pipeline_model_parallel_size"] == 2


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(mixed_data):
    for outcome in Group(
        2, _train_on_devices_of, [1, 1], settings("run", mixed_data, AUTO)
    ).outcomes():
        assert isinstance(outcome, ConfigError) and "No layout fits 2 devices" in str(outcome)
