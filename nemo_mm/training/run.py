"""Train on this rank."""

from nemo_mm.config.schema import Config
from nemo_mm.engine.ranks import Ranks
from nemo_mm.training.job import check_layout, prepare_job


def train(config: Config) -> None:
    """The cheapest checks come first, and Megatron is imported only once all have passed."""
    ranks = Ranks.from_environment()
    layout, architecture = check_layout(config, ranks)

    from nemo_mm.engine.machine import inspect_machine
    from nemo_mm.engine.rendezvous import Rendezvous
    from nemo_mm.training.auto_layout import with_planned_layout

    rendezvous = Rendezvous(ranks, config.trainer.startup_timeout_seconds)
    ranks = rendezvous.placed_ranks()
    ranks.check_counts(config.trainer)
    machine = inspect_machine(config.trainer, config.model, ranks, architecture.decoder.kv_channels)
    job = prepare_job(config, ranks, layout, architecture)
    if config.model.planned_keys():
        job = with_planned_layout(job, machine, rendezvous)

    from nemo_mm.training.session import run_job

    run_job(job, machine, rendezvous)
