"""Each objective's settings are its own, and a step exchanges a fixed number of values."""

from pathlib import Path

import pytest
import torch

from nemo_mm import Callback
from nemo_mm.config import load_config
from nemo_mm.training.run import train_rank
from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm
from tests.support.ranks import run_ranks, settings


@pytest.mark.parametrize(
    ("objective", "key"), [("sft", "shared_prompts=false"), ("reward", "max_length=30")]
)
def test_dpos_settings_do_not_act_under_other_objectives(objective, key, mixed_data, pair_data):
    data = pair_data if objective == "reward" else mixed_data
    options = (
        f"model.objective={objective}",
        "trainer.max_steps=1",
        "model.data.default_system=a b",
    )
    nemo_mm("train", *settings("plain", data, *options))
    output = nemo_mm("train", *settings("set", data, *options, f"model.dpo.{key}"))
    (expected,), (found,) = (read_metrics(Path(run, "metrics.jsonl")) for run in ("plain", "set"))
    assert (found["loss"], found["tokens"]) == (expected["loss"], expected["tokens"])
    assert _work(found) == pytest.approx(_work(expected))
    assert f"objective {objective}: model.dpo.{key.partition('=')[0]}." in output.err


def _work(metrics):
    return metrics["model_flops_per_second"] * metrics["step_seconds"]


class _Collectives(Callback):
    """Profile the second step's collectives."""

    def on_step_start(self, context):
        if context.step == 2:
            self.profile = torch.profiler.profile(record_shapes=True)
            self.profile.start()
        if context.step == 3:
            self.profile.stop()


def _exchanged(overrides):
    train_rank(load_config(overrides), [callback := _Collectives()], owns_process=True)
    events = [event for event in callback.profile.events() if event.name.startswith("gloo:")]
    return sorted((event.name, event.input_shapes) for event in events)


@pytest.mark.slow
def test_what_a_step_exchanges_does_not_grow_with_its_samples(pair_data):
    options = ("model.objective=dpo", "trainer.max_steps=3", "trainer.val_check_interval=9")
    few, many = (
        run_ranks(2, _exchanged, settings(n, pair_data, *options, f"model.global_batch_size={n}"))[
            0
        ]
        for n in (2, 16)
    )
    assert few and few == many
