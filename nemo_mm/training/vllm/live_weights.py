"""Gather the policy's present weights on rank 0, one at a time, and name them as an export does."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_mm.checkpoint.fused_experts import in_form
from nemo_mm.checkpoint.hf import hf_tensors
from nemo_mm.checkpoint.weight_files import Slices
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.model_spec import part_of
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shape
from nemo_mm.models.build import LocalModel
from nemo_mm.models.family import family_of
from nemo_mm.models.weight_list import EMBEDDING, OUTPUT, list_weights
from nemo_mm.training.setup import TrainSetup

Named = Iterator[tuple[str, Tensor]]

_ROW_CHANGES = {EMBEDDING: "embedding.row_changes", OUTPUT: "output_layer.row_changes"}
_BLOCK = re.compile(r".*?\.\d+\.[^.]+(?=\.)")


class _Piece(NamedTuple):
    rank: int
    offsets: Shape
    shape: Shape
    dtype: torch.dtype


class _GatheredWeights(WeightLoader):
    """Merges adapters as an export does, from tensors that have just been gathered."""

    held: dict[str, Tensor]

    def read(self, key: str, shape: Shape, slices: Slices = ()) -> Tensor:
        return self.held[key][slices]


class LiveWeights:
    """All ranks build this, and go through `gathered` to its end together."""

    def __init__(self, setup: TrainSetup, runtime: Runtime, model: LocalModel) -> None:
        self._runtime, self._trained_ids = runtime, list(setup.vocabulary.trained_ids)
        self._shapes = list_weights(setup.spec, setup.vocabulary).all()
        self._merger = _GatheredWeights(setup.spec, setup.config.model, setup.cache)
        self._expert_form = self._merger.expert_form()
        decoder = replace(setup.spec.decoder, vocab_size=setup.vocabulary.size)
        self._spec = replace(setup.spec, decoder=decoder)
        self._own: dict[str, list[tuple[Tensor, Shape, slice]]] = defaultdict(list)
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        self._trained: set[str] = set()
        for of_rank in runtime.gather(list(self._list_own(model))):
            for key, piece, is_trained in of_rank:
                self._pieces[key].append(piece)
                self._trained.update([key] if is_trained else [])

    def gathered(self, only_trained: bool) -> Named:
        """Yield each whole weight, with its adapter merged, on rank 0. Other ranks yield none."""
        keys = [key for key in self._shapes if part_of(key) not in ("adapter", "new_rows")]
        if only_trained:
            changing = {_block(key) for key in keys if self._trained & {*self._terms(key)}}
            keys = [key for key in keys if _block(key) in changing]
        for key in keys:
            terms = {name: self._gather(name) for name in self._terms(key)}
            if self._runtime.is_rank_zero:
                yield key, self._merged(key, terms).cpu()

    def as_exported(self, weights: Iterable[tuple[str, Tensor]]) -> Named:
        """Turn our weights into the tensors of transformers' files."""
        spec, family = self._spec, family_of(self._spec)
        names = family.weight_map(spec)
        tensors = in_form(hf_tensors(spec, weights), spec.decoder, self._expert_form)
        named = ((names.file_name(name), tensor) for name, tensor in tensors)
        return family.as_stored(replace(spec, lora=None), named)

    def _list_own(self, model: LocalModel) -> Iterator[tuple[str, _Piece, bool]]:
        """Note the row ranges that this rank sends, and yield where each lies in its weight."""
        rank = self._runtime.ranks.rank
        for tensor, placement in model.placements.items():
            shape = placement.local_shape
            for key, first, rows, offsets in placement.row_ranges if tensor in model.owned else ():
                if rows:
                    self._own[key].append((tensor, shape, slice(first, first + rows)))
                    piece = _Piece(rank, offsets, (rows, *shape[1:]), tensor.dtype)
                    yield key, piece, tensor.requires_grad

    def _terms(self, key: str) -> list[str]:
        """List a weight and all that is added to it."""
        layer = key.removesuffix(".weight")
        names = (key, f"{layer}.lora.up", f"{layer}.lora.down", _ROW_CHANGES.get(key, ""))
        return [name for name in names if name in self._shapes]

    def _gather(self, key: str) -> Tensor:
        # The copy of a quantised weight holds the values that the model computes with.
        own = (
            tensor.detach().view(shape)[rows].clone(memory_format=torch.contiguous_format)
            for tensor, shape, rows in self._own[key]
        )
        if not self._runtime.is_rank_zero:
            for values in own:
                dist.send(values, 0)
            return torch.empty(0)
        pieces, device = self._pieces[key], self._runtime.machine.device
        whole = torch.empty(self._shapes[key], dtype=pieces[0].dtype, device=device)
        for rank, offsets, shape, dtype in pieces:
            values = torch.empty(shape, dtype=dtype, device=device) if rank else next(own)
            if rank:
                dist.recv(values, rank)
            place = (slice(at, at + size) for at, size in zip(offsets, shape, strict=True))
            whole[tuple(place)] = values
        return whole

    def _merged(self, key: str, terms: dict[str, Tensor]) -> Tensor:
        self._merger.held = terms
        values = self._merger.merged(key, self._shapes[key])
        if (changes := terms.get(_ROW_CHANGES.get(key, ""))) is not None:
            values[self._trained_ids] += changes
        return values.to(terms[key].dtype)


def _block(key: str) -> str:
    """Name a weight's attention block, MLP or module.

    vLLM joins a block's matrices, and leaves undefined what it is not sent of a joined one.
    """
    match = _BLOCK.match(key)
    return match[0] if match else key.rpartition(".")[0]
