"""The planner against what a rank really allocates."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_mm.config import load_config
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.weight_list import list_weights
from nemo_mm.planning.memory import MemoryEstimator
from tests.support import models
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    AUDIO,
    CP2,
    EP2,
    EXPERTS,
    FROZEN_LLM,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    RECOMPUTE,
    SP,
    SPREAD,
    TIED,
    TP2,
    run_ranks,
    settings,
)
from tests.support.samples import noise_image, record, write_records


class Allocations(TorchDispatchMode):
    """The peak of the bytes in tensors that were made inside this context."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        inputs = {
            id(t.untyped_storage()) for t in tree_leaves([arguments, options]) if torch.is_tensor(t)
        }
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in inputs | self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key, size):
        self.live.remove(key)
        self.now -= size


def _real_and_planned(overrides, measures):
    with models.built(overrides) as (job, runtime, model):
        trainer, step = models.trainer(job, runtime, model)
        allocations = Allocations()
        if measures:
            with allocations:
                trainer.train_step(step, 1)
        own = trainer.optimizer._flat_ranges()
        states = [
            t
            for p, _, found in own
            for name, t in found.items()
            if name.startswith("exp_avg") or (name == "param" and p.dtype != t.dtype)
        ]
        buffers = [
            b
            for wrapped in trainer.chunks
            for b in wrapped.buffers + wrapped.expert_parallel_buffers
        ]
        real = (
            sum(parameter.nbytes for parameter in model.placements),
            sum(buffer.grad_data.nbytes for buffer in buffers),
            sum(state.nbytes for state in states),
            allocations.peak,
        )
        listed = list_weights(job.spec, job.vocabulary).all()
        assert all(listed[place.key] == place.whole_shape for place in model.placements.values())
        estimator = MemoryEstimator(
            job.spec,
            job.vocabulary,
            job.config.model,
            runtime.machine.dtype.itemsize,
            on_gpu=False,
        )
        largest = BatchStats(
            *map(max, zip(*(batch.stats() for batch in step.micro_batches), strict=True))
        )
        recomputes = job.config.model.activations_checkpoint_granularity == "full"
        planned = estimator.stage(
            *(job.dims, job.layers, runtime.pp_rank),
            *(largest, len(step.micro_batches), recomputes),
        )
        return runtime.pp_rank, real, planned


ODD = ("model.hidden_size=40", "model.ffn_hidden_size=52", "model.make_vocab_size_divisible_by=3")


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize(
    "layout",
    [
        (3, *ODD, *OVERLAP, *AUDIO, "model.normalization=layernorm", "model.bias=true"),
        (
            4,
            PP2,
            TIED,
            *ODD,
            "trainer.precision=bf16",
            "model.mm_cfg.mm_mlp_adapter_type=mlp_downsample",
        ),
        (4, TP2, PP2, INTERLEAVED, *LORA, FROZEN_TOWER, "model.data.conv_template=llama_3"),
        (4, *EXPERTS, EP2, "model.mm_cfg.vision_encoder.model_type=siglip"),
        (4, CP2, PP2, SPREAD, FROZEN_TOWER),
    ],
    ids=["dp3", "pp2_dp2_tied_bf16", "tp2_pp2_lora", "ep2_dp4", "cp2_pp2_spread"],
)
def test_parameter_gradient_and_optimizer_bytes_are_exact(layout, mixed_data):
    outcomes = run_ranks(
        layout[0], _real_and_planned, settings("run", mixed_data, *layout[1:]), False
    )
    for stage, (weights, gradients, _, _), planned in outcomes:
        busiest = max(real[2] for other, real, _ in outcomes if other == stage)
        assert (planned.weights, planned.gradients, planned.optimizer) == (
            weights,
            gradients,
            busiest,
        )


WIDE = ("model.hidden_size=256", "model.ffn_hidden_size=704", "model.num_attention_heads=8")
SHAPES = {
    "wide": (1, *WIDE, FROZEN_TOWER),
    "deep_frozen_pp2": (
        2,
        PP2,
        "model.num_layers=12",
        FROZEN_LLM,
        "model.mm_cfg.vision_encoder.num_layers=4",
    ),
    "cp2": (2, CP2, *WIDE, FROZEN_TOWER),
    "one_layer_recomputed": (1, *WIDE, RECOMPUTE, "model.activations_checkpoint_method=block"),
    "tp2_recomputed_large_vocabulary": (
        2,
        *WIDE,
        TP2,
        SP,
        RECOMPUTE,
        "model.override_vocab_size=16000",
    ),
}


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize("shape", SHAPES)
def test_activations_are_within_a_fifth(shape):
    for number in range(16):
        noise_image(number).save(f"{number}.png")
    data = write_records(
        "a.json", [record("<image>" + "q" * 50, "a" * 50, image=f"{n}.png") for n in range(16)]
    )
    ranks, *options = (
        *SHAPES[shape],
        "model.global_batch_size=16",
        "model.micro_batch_tokens=1024",
    )
    for _, real, planned in run_ranks(
        ranks, _real_and_planned, settings("run", data, *options), True
    ):
        print(f"planned {planned.activations:,} bytes, measured {real[3]:,}")
        assert planned.activations == pytest.approx(real[3], rel=0.2)


HEADS = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8}
DELTA_NETS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NETS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
DECODERS = {"gemma3_text": HEADS, "qwen3_5_text": HEADS | DELTA_NETS}


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_post_norms_and_delta_nets_are_planned_within_a_fifth(family):
    models.save_decoder("llm", family, **DECODERS[family])
    data = write_records("a.json", [record(f"{n}" + "q" * 80, "a" * 80) for n in range(8)])
    overrides = settings("run", data, *models.restored("llm"), "model.micro_batch_tokens=1024")
    ((_, real, planned),) = run_ranks(1, _real_and_planned, overrides, True)
    print(f"planned {planned.activations:,} bytes, measured {real[3]:,}")
    assert (planned.weights, planned.gradients, planned.optimizer) == real[:3]
    assert planned.activations == pytest.approx(real[3], rel=0.2)


def test_yi_34b_on_1024_gpus(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    lines = nemo_mm("plan", "+conf=yi_34b", "--gpus=1024", "--memory=80").out.splitlines()
    offers = [line.split() for line in lines if line.startswith("    model.")]
    assert len(offers) == 5
    for overrides in offers:
        assert ParallelDims.of(load_config(["+conf=yi_34b", *overrides]).model, 1024).dp <= 256
    assert "No layout fits" in nemo_mm("plan", "+conf=yi_34b", "--gpus=2", status=1).out


def test_context_parallelism_is_proposed_only_for_long_samples(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    job = ("plan", "+conf=llama3_8b_finetune", "--gpus=32", "--memory=40")
    assert " CP" not in nemo_mm(*job).out
    long = nemo_mm(*job, "model.encoder_seq_length=524288", "--sample-tokens=200000").out
    assert " CP" in long.partition("fastest first by estimate:")[2].splitlines()[1]
