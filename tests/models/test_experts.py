"""The load-balancing loss of a mixture of experts."""

import pytest
import torch

from tests.support import models
from tests.support.commands import said, start_training
from tests.support.ranks import (
    EP2,
    EXPERTS,
    PP2,
    RECOMPUTE,
    TP2,
    curve,
    roll_back,
    run_ranks,
    settings,
    train,
)
from tests.support.samples import record, write_records

ROUTER = "decoder.layers.1.mlp.router.weight"


def _step(overrides):
    with models.built(overrides) as (job, runtime, model):
        trainer, batch = models.trainer(job, runtime, model)
        metrics = models.train_step(trainer, batch)
        gradients = [
            p.main_grad.numpy().copy()
            for p, place in model.placements.items()
            if place.key == ROUTER
        ]
        return metrics, gradients, job.data.corpus.parts[0].samples(0)[0]


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize(
    "layout",
    [(1,), (4, TP2, PP2, RECOMPUTE, "model.pipeline_layers=[2,2]")],
    ids=["one", "tp2_pp2"],
)
def test_the_loss_and_its_gradient_ignore_padding(layout):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    decoder = models.save_decoder("llm", "mixtral", num_local_experts=4)
    data = write_records("a.json", [record("Why is it?", "So, and so.")])
    options = (
        *models.pretrained("llm"),
        "model.moe_aux_loss_coeff=0.7",
        "model.global_batch_size=1",
        "trainer.gradient_clip_val=0",
    )
    metrics, (gradient,), sample = run_ranks(
        layout[0], _step, settings("run", data, *options, *layout[1:])
    )[0]

    output = decoder(torch.tensor(sample.tokens[:-1])[None], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits[0], torch.tensor(sample.labels[1:]))
    # transformers counts each of a token's two experts as a whole token.
    balance = sum(load_balancing_loss_func((logits,), 4, 2) / 2 for logits in output.router_logits)
    (loss + 0.7 * balance).backward()
    assert sample.length % 64 and metrics["aux_loss"] == pytest.approx(balance.item() / 4, rel=1e-5)
    torch.testing.assert_close(
        torch.tensor(gradient), decoder.model.layers[1].mlp.gate.weight.grad, rtol=1e-4, atol=1e-6
    )


@pytest.mark.slow
def test_a_checkpoint_moves_between_layouts(mixed_data):
    options = (*EXPERTS, "trainer.max_steps=8", "trainer.val_check_interval=2")
    expected, run = curve(train("whole", mixed_data, *options)), "whole"
    for step, layout in ((2, EP2), (4, TP2), (6, PP2)):
        run = roll_back(run, step, f"from_{step}")
        found = curve(train(run, mixed_data, *options, layout, ranks=2))
    assert found == pytest.approx(expected, rel=1e-4)


def test_frozen_experts_are_counted_and_saved_from_every_rank(mixed_data):
    options = (*EXPERTS, EP2, "model.mm_cfg.llm.freeze=true", "trainer.max_steps=1")
    assert start_training(2, settings("run", mixed_data, *options)).outcomes() == [0, 0]
    saved = models.saved_tensors("run")
    assert "decoder.layers.0.mlp.experts.3.linear_fc2.weight" in saved
    sizes = [saved[key].numel() for key in saved if key.startswith(("decoder", "embed", "output"))]
    assert f"{sum(sizes):,} frozen parameters" in said()
