"""A model, loaded whole into this process."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nemo_mm.config.layout import Layout
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError
from nemo_mm.weights.loading import load_weights
from nemo_mm.weights.saved_model import SavedModel


class TrainedModel:
    def __init__(
        self, location: str | Path, overrides: Sequence[str] = (), scores: bool = False
    ) -> None:
        """`scores` says whether a reward model is expected."""
        saved = SavedModel.open(location, overrides)
        self.config, self.processor = config, processor = saved.config, saved.processor
        architecture = processor.architecture
        if bool(architecture.scores) != scores:
            command = "generate" if scores else "score"
            raise ConfigError(
                f"{location} is {'no' if scores else 'a'} reward model. Use `nemo-mm {command}`."
            )
        machine = inspect_machine(
            config.trainer, config.model, Ranks(), architecture.decoder.kv_channels
        )
        self.device = machine.device
        # Megatron loads only now: the machine decides what it may import.
        from nemo_mm.engine.runtime import Runtime
        from nemo_mm.models.assembly import build_model

        self._runtime = Runtime(
            Ranks(), Layout.of(config.model, processes=1), machine, config.trainer
        )
        try:
            layers = [architecture.decoder.num_layers]
            model = build_model(architecture, saved.vocabulary, config.model, layers, self._runtime)
            for parameter in model.placements:
                parameter.requires_grad = False
            load_weights(model.placements, saved.weights)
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

    def output(self, batch: MicroBatch) -> Tensor:
        """Log-probabilities [targets], or a reward head's outputs [targets, output_dim]."""
        return self._run(batch, None, "log_probs")

    def logits(self, batch: MicroBatch, cache: KeyValueCache | None = None) -> Tensor:
        """[target rows, vocabulary]"""
        return self._run(batch, cache, "logits")

    @torch.no_grad()
    def _run(self, batch: MicroBatch, cache: KeyValueCache | None, wants: str) -> Tensor:
        from nemo_mm.engine.device_batch import DeviceBatch

        return self._stage(DeviceBatch(batch, self.device, cache, wants))
