"""Run the training loop on the pretended GPU, and measure its second step."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.dry_run.meter import Meter
from nemo_mm.config import load_config
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.ranks import Ranks
from nemo_mm.planning.memory import MemoryEstimator
from nemo_mm.training.setup import TrainSetup, check_layout, prepare_setup
from nemo_mm.training.state import TrainState
from nemo_mm.training.stopping import StopRequests
from nemo_mm.training.watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class Measurement:
    layout: str
    micro_batches: list[int]
    """Their lengths."""
    peak_gib: float
    resident_gib: float
    """What stays from step to step."""
    planned_gib: float
    """What the planner says for the longest of these micro-batches."""
    flops: float
    """Of the products and the attention that ran on this rank."""
    counted_flops: float
    """This rank's part of what the MFU is computed from."""
    seconds: Counter[str]
    sent: Counter[str]
    waits: Counter[str]
    host_collectives: list[tuple[str, int]]
    graphs: Counter[str]
    graphs_after_self_check: int


def measure(model: str, size: int, overrides: Sequence[str]) -> Measurement:
    """This changes torch and Megatron for good, so give it a process of its own."""
    from benchmarks.dry_run.pretence import DEVICE, LoneRendezvous, PretendedGpu, pretend
    from nemo_mm.training.auto_layout import with_planned_layout

    dtype = torch.float16 if "trainer.precision=16" in overrides else torch.bfloat16
    machine = PretendedGpu(device=DEVICE, dtype=dtype, attention="flash")
    rendezvous, meter = LoneRendezvous(size), Meter()
    with tempfile.TemporaryDirectory() as scratch:
        setup = _prepare(model, size, overrides, Path(scratch))
        setup = with_planned_layout(setup, machine, rendezvous)
        graphs = pretend(meter)
        with meter:
            step, checked = _train(setup, machine, rendezvous, meter, graphs)
    return Measurement(
        layout=str(setup.dims),
        micro_batches=[len(batch.tokens) for batch in step.micro_batches],
        peak_gib=meter.peak / 2**30,
        resident_gib=meter.resident / 2**30,
        planned_gib=_planned_bytes(setup, step) / 2**30,
        flops=meter.flops,
        counted_flops=_counted_flops(setup, step),
        seconds=meter.seconds,
        sent=meter.sent,
        waits=meter.waits,
        host_collectives=meter.host_collectives,
        graphs=graphs,
        graphs_after_self_check=graphs.total() - checked,
    )


def _prepare(model: str, size: int, overrides: Sequence[str], folder: Path) -> TrainSetup:
    settings = [
        *workloads.job_settings(model, folder, samples=256),
        *("model.parallel_layout=auto", "model.global_batch_size=128", "model.data.num_workers=0"),
        *("trainer.max_steps=3", "trainer.log_every_n_steps=10"),
    ]
    config = load_config([*settings, *overrides])
    nodes = -(-size // 8)
    ranks = Ranks(launcher="torchrun", size=size, local_size=size // nodes, nodes=nodes)
    return prepare_setup(config, ranks, *check_layout(config, ranks))


class _Measured(Exception):
    """Ends the loop as it begins its third step."""


def _train(
    setup: TrainSetup, machine: Any, rendezvous: Any, meter: Meter, graphs: Counter[str]
) -> tuple[StepBatch, int]:
    """Return the measured step's batch, and how many graphs the self-check made."""

    from nemo_mm.engine.runtime import Runtime
    from nemo_mm.models.build import build_model
    from nemo_mm.models.self_check import compiled_calls
    from nemo_mm.training.dataloader import StepLoader
    from nemo_mm.training.trainer import Trainer

    config = setup.config
    runtime = Runtime(setup.ranks, setup.dims, machine, config.trainer, rendezvous)
    model = build_model(setup.spec, setup.vocabulary, config.model, setup.layers, runtime)
    for function, *arguments in compiled_calls(model, machine):
        function(*arguments)
    del arguments
    checked = graphs.total()
    loader = StepLoader(setup, runtime, TrainState())
    stops = StopRequests(config.trainer, config.exp_manager.run_folder, is_rank_zero=False)
    watchdog = Watchdog(runtime.store, setup.ranks, config.trainer)
    trainer = Trainer(setup, runtime, model, loader, stops, watchdog)
    train_step, measured = trainer.train_step, []

    def measure_step_2(batch: StepBatch, step: int) -> Any:
        if step == 3:
            raise _Measured
        meter.reset()
        measured[:] = [batch]
        return train_step(batch, step)

    trainer.train_step = measure_step_2
    with suppress(_Measured), loader.training() as batches:
        trainer.train(batches, built_in=())
    return measured[0], checked


def _counted_flops(setup: TrainSetup, step: StepBatch) -> float:
    """Count the operations of rank 0: its part of the first stage's layers, and its frames."""
    costs, dims = setup.flops, setup.dims
    works = [batch.stats(0, dims.frame_ranks) for batch in step.micro_batches]
    work = BatchStats(*map(sum, zip(*works, strict=True)))
    split = sum(setup.layers[:: dims.pp]) * costs.of_one_layer(work)
    if dims.pp == 1:
        split += costs.per_target * work.targets
    return split / dims.frame_ranks + costs.of_encoders(work)


def _planned_bytes(setup: TrainSetup, step: StepBatch) -> int:
    model, batches = setup.config.model, step.micro_batches
    largest = BatchStats(*map(max, zip(*(batch.stats() for batch in batches), strict=True)))
    recomputes = model.activations_checkpoint_granularity == "full"
    estimator = MemoryEstimator(setup.spec, setup.vocabulary, model, value_bytes=2)
    return estimator.stage(setup.dims, setup.layers, 0, largest, len(batches), recomputes).total
