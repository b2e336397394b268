"""Where each weight comes from when no checkpoint has it: a pretrained model, or the seed."""

from functools import cache

import torch
from torch import Tensor

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.engine.shards import Shard
from nemo_mm.hub import Source
from nemo_mm.models.parameter_names import EMBEDDING, OUTPUT, part_of
from nemo_mm.weights import initial, names
from nemo_mm.weights.pretrained import WeightFiles

_TOWER_PREFIXES = ("vision_model.", "")
_ROWS_AT_ONCE = 8192


class Origins:
    def __init__(self, architecture: Architecture, settings: ModelConfig) -> None:
        self._architecture, self._settings = architecture, settings
        self.files = cache(lambda source: WeightFiles(source.weight_files(), source.name))

    def source(self, key: str) -> Source | None:
        """None for a weight that starts at random, or at zero."""
        is_change = key.endswith("row_changes")
        return None if is_change else self._architecture.sources().get(part_of(key))

    def fill(self, shard: Shard) -> None:
        key, decoder, rows = shard.key, self._architecture.decoder, shard.whole_shape[0]
        if (source := self.source(key)) is None:
            spread, seed = self._settings.init_method_std, self._settings.seed
            shard.data.copy_(
                initial.initial_value(key, shard.whole_shape, decoder, spread, seed)[shard.slices]
            )
            return
        files = self.files(source)
        if part_of(key) == "tower":
            spellings = [prefix + key.removeprefix("tower.") for prefix in _TOWER_PREFIXES]
            files.fill(
                shard, names.whole(next((n for n in spellings if n in files), spellings[0]), rows)
            )
        elif key in (EMBEDDING, OUTPUT):
            stripes = names.decoder_stripes(key, decoder.vocab_size, decoder)
            files.fill(shard, stripes)
            self._fill_new_rows(shard, files, stripes[0].name)
        else:
            files.fill(shard, names.decoder_stripes(key, rows, decoder))

    def _fill_new_rows(self, shard: Shard, files: WeightFiles, name: str) -> None:
        """New tokens start near the mean row, where they hardly disturb the softmax."""
        known, wanted = self._architecture.decoder.vocab_size, shard.slices[0]
        new_ids = range(max(wanted.start, known), wanted.stop)
        if not new_ids:
            return
        mean, spread = _row_statistics(files, name, known)
        for token in new_ids:  # a little noise tells them apart
            noise = initial.normal(f"{shard.key} {token}", mean.shape, self._settings.seed)
            shard.data[token - wanted.start] = mean + 0.01 * spread * noise


def _row_statistics(files: WeightFiles, name: str, rows: int) -> tuple[Tensor, Tensor]:
    starts = range(0, rows, _ROWS_AT_ONCE)
    blocks = (
        files.read(name, (slice(at, min(at + _ROWS_AT_ONCE, rows)),)).double() for at in starts
    )
    mean, squares = (
        torch.stack([torch.stack([b.sum(0), b.square().sum(0)]) for b in blocks]).sum(0) / rows
    )
    return mean.float(), (squares - mean.square()).clamp(min=0).sqrt().float()
