"""Resolve `model.parallel_layout=auto`: the planner chooses for the devices and data at hand."""

import logging
from dataclasses import replace

import numpy as np

from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.dataset import Corpus
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.errors import ConfigError
from nemo_mm.planning.search import USABLE_SHARE, Cluster, Plan, Planner
from nemo_mm.training.setup import TrainSetup, typical_sample
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)
_WAYS_OUT = "Take more GPUs, use LoRA, or lower model.encoder_seq_length; see `nemo-mm plan`."


def with_planned_layout(setup: TrainSetup, machine: Machine, rendezvous: Rendezvous) -> TrainSetup:
    """Return the setup with the fastest layout that fits. All ranks call this, and choose alike."""
    ranks, corpus = setup.ranks, setup.data.corpus
    local_view = [machine.memory_gib(ranks), typical_sample(corpus), largest_sample(corpus)]
    views = rendezvous.all_gather("planning", local_view)
    # Ranks whose data differ are refused later, which needs the same process groups on all.
    _, typical, largest = views[0]
    cluster = Cluster(ranks.size, ranks.size // ranks.nodes, min(view[0] for view in views))
    planner = Planner(
        setup.config.model,
        setup.spec,
        setup.vocabulary,
        cluster,
        typical=BatchStats(*typical),
        largest=BatchStats(*largest),
        value_bytes=machine.dtype.itemsize,
        on_gpu=machine.on_gpu,
    )
    plan = planner.as_configured()
    _announce(plan, cluster)
    config = replace(setup.config, model=plan.model)
    return replace(setup, config=config, dims=plan.dims, layers=plan.layers)


def largest_sample(corpus: Corpus) -> BatchStats:
    """Describe the worst case: the longest sample, as dense in frames and targets as any."""
    lengths = np.maximum(corpus.lengths, 1)
    tokens = float(lengths.max())
    frames, targets = (
        float((corpus.column(name) / lengths).max()) for name in ("frames", "targets")
    )
    return BatchStats(tokens, tokens**2, tokens * frames, tokens * targets)


def _announce(plan: Plan, cluster: Cluster) -> None:
    size = f"{cluster.memory_gib:.0f} GiB"
    # Unlike the activations, these bytes are known exactly.
    resident = max(stage.total - stage.activations for stage in plan.memory) / 2**30
    if resident > cluster.memory_gib:
        raise ConfigError(
            f"No layout fits {counted(cluster.gpus, 'device')} of {size}. The smallest, {plan}, "
            f"needs {resident:.0f} GiB for weights, gradients and optimizer alone. {_WAYS_OUT}"
        )
    log.info(
        "Planner    chose %s, for an estimated %.1f of %s\n           %s",
        *(plan, plan.peak_gib, size, " ".join(plan.overrides())),
    )
    if plan.peak_gib > USABLE_SHARE * cluster.memory_gib:
        log.warning("No layout leaves memory to spare; this is the smallest. %s", _WAYS_OUT)
