"""The update that never waits for the device: fp16's loss scale, and steps that are read late."""

import json
import random

import pytest
import torch

from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.config import load_config
from nemo_mm.utils.patching import Patches
from tests.support import models
from tests.support.ranks import TIED, curve, run_ranks, settings, train


def test_fp16_skips_no_step_with_its_defaults(mixed_data):
    options = ("model.micro_batch_tokens=4096", "model.global_batch_size=16")
    metrics = train("half", mixed_data, *options, "trainer.precision=16")
    assert metrics[-1]["skipped_steps"] == 0
    assert curve(metrics) == pytest.approx(curve(train("full", mixed_data, *options)), rel=0.01)


def test_fp16_finds_its_scale_without_ending_the_run(mixed_data):
    options = ("trainer.precision=16", "model.native_amp_init_scale=1e8", "model.hysteresis=1")
    metrics = train(
        "run", mixed_data, *options, "trainer.max_steps=12", "trainer.max_skipped_steps=2"
    )
    skipped = metrics[-1]["skipped_steps"]
    assert 2 < skipped < 12 and metrics[-1]["grad_norm"] > 0
    state = find_checkpoint("run").manifest["optimizer"]
    assert state["updates"] == 12 - skipped
    assert state["loss_scaler"]["scale"] == 1e8 / 4096 / 2**skipped


def _scales_of_both(seed):
    from megatron.core.optimizer.grad_scaler import DynamicGradScaler

    from nemo_mm.engine import cpu_stand_in
    from nemo_mm.engine.loss_scaler import LossScaler

    cpu_stand_in.install(Patches())
    keys = ("native_amp_init_scale=8", "native_amp_growth_interval=3", "encoder_seq_length=1000")
    ours = LossScaler(load_config([f"model.{key}" for key in keys]).model, torch.device("cpu"))
    theirs, rng, scales = DynamicGradScaler(8, 1, 2, 0.5, 3, 2), random.Random(seed), []
    for _ in range(500):
        overflowed = rng.random() < 0.3
        ours.update(torch.tensor(overflowed)), theirs.update(overflowed)
        ours.load_state_dict(json.loads(json.dumps(ours.state_dict())))
        scales.append((ours.scale.item() * 1024, theirs.scale.item()))
    return scales


def test_the_loss_scale_follows_megatrons_rule():
    ours, theirs = zip(*run_ranks(1, _scales_of_both, 0)[0], strict=True)
    assert ours == theirs and min(ours) == 1 and max(ours) > 8


def test_logging_seldom_changes_neither_the_weights_nor_the_logged_lines(mixed_data):
    every = train("every", mixed_data, "trainer.max_steps=7")
    seldom = train("seldom", mixed_data, "trainer.max_steps=7", "trainer.log_every_n_steps=3")
    assert [line["step"] for line in seldom] == [1, 3, 6, 7]
    assert curve(seldom) == curve([every[step - 1] for step in (1, 3, 6, 7)])
    models.assert_same_bits(models.saved_tensors("seldom"), models.saved_tensors("every"))


def _sizes_allocated_in_a_step(overrides):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            is_new = not (operation.is_view or operation._schema.is_mutable)
            if is_new and torch.is_tensor(result) and result.is_cpu and not result._is_zerotensor():
                made.append((operation.overloadpacket.__name__, tuple(result.shape)))
            return result

    made = []
    with models.built(overrides) as built:
        trainer, batch = models.trainer(*built)
        with Sizes():
            trainer.train_step(batch, 1)
    return made


@pytest.mark.parametrize("tied", [(), (TIED,)], ids=["untied", "tied"])
def test_head_and_embedding_allocate_no_gradient_for_their_weights(tied, mixed_data):
    overrides = settings("run", mixed_data, "model.override_vocab_size=1280", *tied)
    (made,) = run_ranks(1, _sizes_allocated_in_a_step, overrides)
    assert any(shape[1:] == (1280,) for _, shape in made), "the logits"
    assert [name for name, shape in made if shape == (1280, 64)] == []


def test_lora_adds_no_tensor_as_wide_as_its_layer(mixed_data):
    """The first MLP layer's output, of the width 256, comes from one product and no addition."""
    lora = ("model.peft.peft_scheme=lora", "model.peft.lora_tuning.target_modules=[mlp]")
    with_lora, without = (
        run_ranks(1, _sizes_allocated_in_a_step, settings("run", mixed_data, *options))[0]
        for options in (lora, ("model.mm_cfg.llm.freeze=true",))
    )

    def wide(made):
        return sorted(
            call for call in made if call[1][-1:] in ((256,), (128,)) and call[1][0] >= 64
        )

    assert wide(without) and wide(with_lora) == wide(without)
