"""KTO, ORPO, SimPO, CPO and MPO as pure functions, against TRL's values and the papers' maths."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from nemo_mm.config import load_config
from nemo_mm.errors import ConfigError
from nemo_mm.objectives import dpo_loss, kto_loss, orpo_loss, simpo_loss
from tests.support.samples import golden

CASES = golden("post_training.json")


def cases(name):
    return pytest.mark.parametrize("case", CASES[name]["cases"], ids=lambda case: case["id"])


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def close(found, expected):
    found = torch.as_tensor(found).detach()
    np.testing.assert_allclose(found, expected, rtol=CASES["rtol"], atol=CASES["atol"])


def check_pairs(case, loss_function, reduce, nll_parts):
    inputs = {name: list(map(leaf, rows)) for name, rows in case["inputs"].items()}
    sides = [torch.stack(list(map(reduce, inputs[side]))) for side in ("chosen", "rejected")]
    nll = -torch.cat([row for part in nll_parts for row in inputs[part]]).mean()
    expected = case["expected"]
    close(loss_function(*sides, **case["options"])[0], expected["pair_losses"])
    losses, *rewards = loss_function(*sides, nll=nll, **case["options"])
    losses.mean().backward()
    close(losses.mean(), expected["loss"])
    for side, reward in zip(("chosen", "rejected"), rewards, strict=True):
        close(torch.cat([row.grad for row in inputs[side]]), np.hstack(expected[f"grad_{side}"]))
        close(reward.mean(), expected["metrics"][f"rewards/{side}"])
        assert not reward.requires_grad


@cases("kto")
def test_kto(case):
    inputs, expected = dict(case["inputs"]), case["expected"]
    labels = torch.tensor(inputs.pop("labels"))
    inputs = {name: leaf(values) for name, values in inputs.items()}
    losses, rewards, baseline = kto_loss(labels=labels, **inputs, **case["options"])
    losses.mean().backward()
    close(losses.mean(), expected["loss"])
    close(inputs.pop("logps").grad, expected["grad_logps"])
    close(baseline, expected["metrics"]["kl"])
    close(rewards[~labels].mean(), expected["metrics"]["rewards/rejected"])
    assert all(other.grad is None for other in inputs.values())


@cases("orpo")
def test_orpo(case):
    check_pairs(case, orpo_loss, torch.mean, ("prompt", "chosen"))


@cases("simpo_cpo")
def test_simpo_and_cpo(case):
    is_summed = case["options"]["loss_type"] in ("sigmoid", "hinge")
    check_pairs(case, simpo_loss, torch.sum if is_summed else torch.mean, ("chosen",))


def test_orpo_stays_finite_on_memorised_answers():
    means = torch.tensor([[0.0, -1.0], [-1.0, 0.0], [0.0, 0.0]], requires_grad=True)
    losses = orpo_loss(*means.T)[0]
    losses.sum().backward()
    assert losses.isfinite().all() and means.grad.isfinite().all()
    assert losses[0] < losses[2] < losses[1]


def test_the_defaults_are_those_of_the_papers():
    loss = partial(simpo_loss, leaf([-1.0]), leaf([-3.0]), nll=7.0)
    close(loss()[0], math.log1p(math.exp(-(2 * 2 - 1))))
    close(loss(loss_type="sigmoid")[0], math.log1p(math.exp(-0.1 * 2)) + 7)
    good, bad = (2 * (1 - math.exp(mean) ** -0.25) / 0.25 for mean in (-1, -3))
    expected = [[math.log1p(math.exp(bad - good + 1))], [good], [bad]]
    close(torch.stack(loss(loss_type="alphapo", alpha=0.25)), expected)


def test_mpo_is_the_weighted_sum_of_its_terms():
    values = -9 * torch.rand(4, 5, generator=torch.Generator().manual_seed(0))
    loss = partial(dpo_loss, *values, shift=0.0, nll=1.5)
    sigmoid, bco = (loss(loss_type=name)[0] for name in ("sigmoid", "bco_pair"))
    types = ["sigmoid", "bco_pair", "sft"]
    close(loss(loss_type=types)[0], sigmoid + bco + 1.5)
    close(loss(loss_type=types, loss_weights=[0.8, 0.2, 2])[0], 0.8 * sigmoid + 0.2 * bco + 3)
    with pytest.raises(ConfigError, match="needs `nll`"):
        dpo_loss(*values, loss_type=types)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("dpo.loss_type=[sigmoid,sft] dpo.loss_weights=[1]", "Give each loss one weight"),
        ("dpo.loss_type=[sigmoid,sft] dpo.rpo_alpha=1", "the same term"),
        ("dpo.loss_type=[sigmoid,ipo]", "cannot list `ipo`"),
        ("dpo.loss_type=[sigmoid,sigmoid]", "each loss once"),
        ("dpo.loss_type=[]", "no loss to train with"),
        ("dpo.loss_type=[sigmoid,aot] dpo.use_weighting=true", "cannot go with `aot`"),
        ("kto.desirable_weight=0 kto.undesirable_weight=0", "cannot both be 0"),
        ("kto.sync_ref_model=true kto.ref_model=other", "In model.kto, sync_ref_model needs"),
        ("simpo.loss_type=alphapo", "needs an alpha"),
        ("simpo.loss_type=hinge simpo.alpha=1", "is cpo_alpha"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        load_config([f"model.{option}" for option in options.split()])
