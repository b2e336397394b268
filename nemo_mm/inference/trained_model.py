"""A checkpoint, loaded whole into this process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nemo_mm.config import Config, load_config
from nemo_mm.config.layout import Layout
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.weights.checkpoint import find_checkpoint


def for_one_process(config: Config) -> Config:
    """How the run was spread and sped up says nothing about this machine."""
    model = replace(
        config.model,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
        pipeline_layers=None,
        activations_checkpoint_granularity=None,
        transformer_engine=False,
        fp8=False,
        gradient_accumulation_fusion=False,
        data=replace(config.model.data, cache_dir=None, overwrite_cache=False),
    )
    return replace(config, model=model, trainer=TrainerConfig())


class TrainedModel:
    def __init__(self, run: str | Path, overrides: Sequence[str] = ()) -> None:
        self.checkpoint = checkpoint = find_checkpoint(run)
        self.config = config = load_config(overrides, base=for_one_process(checkpoint.config))
        self.processor = checkpoint.processor(config)
        architecture, layout = self.processor.architecture, Layout.of(config.model, processes=1)
        machine = inspect_machine(
            config.trainer, config.model, Ranks(), architecture.decoder.kv_channels
        )
        self.device = machine.device
        # Megatron loads only now: the machine decides what it may import.
        from nemo_mm.engine.runtime import Runtime
        from nemo_mm.models.assembly import build_model
        from nemo_mm.weights.loading import load_weights

        self._runtime = Runtime(Ranks(), layout, machine, config.trainer)
        try:
            layers = [architecture.decoder.num_layers]
            model = build_model(
                architecture, checkpoint.vocabulary, config.model, layers, self._runtime
            )
            load_weights(model, checkpoint.config.model, checkpoint, config.model.data.cache_dir)
        except BaseException:
            self.close()
            raise
        self._stage = model.chunks[0].eval()

    def __enter__(self) -> "TrainedModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._runtime.close()

    @torch.no_grad()
    def log_probs(self, batch: MicroBatch) -> Tensor:
        """[targets]"""
        from nemo_mm.engine.device_batch import DeviceBatch

        return self._stage(DeviceBatch(batch, self.device))

    @torch.no_grad()
    def logits(self, batch: MicroBatch, cache: KeyValueCache | None = None) -> Tensor:
        """[target rows, vocabulary]"""
        from nemo_mm.engine.device_batch import DeviceBatch

        return self._stage(DeviceBatch(batch, self.device, cache, wants_logits=True))
