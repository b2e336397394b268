"""Train on this rank."""

from nemo_mm.config.schema import Config
from nemo_mm.engine.ranks import Ranks
from nemo_mm.training.job import check_layout, prepare_job


def train(config: Config) -> None:
    """The cheapest checks come first, and Megatron is imported only once all have passed."""
    ranks = Ranks.from_environment()
    layout, architecture = check_layout(config, ranks)

    from nemo_mm.engine.machine import inspect_machine

    machine = inspect_machine(config.trainer, config.model, ranks, architecture.decoder.kv_channels)
    job = prepare_job(config, ranks, layout, architecture)

    from nemo_mm.training.session import run_job

    run_job(job, machine)
