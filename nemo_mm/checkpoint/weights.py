"""Read any weight of a model by our name, from a checkpoint, a weight source or the seed."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from nemo_mm.checkpoint import initial
from nemo_mm.checkpoint.fused_experts import ExpertForm
from nemo_mm.checkpoint.hf import TransformersReader
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.checkpoint.nemo_weights import NemoReader
from nemo_mm.checkpoint.open_clip import OpenClipReader
from nemo_mm.checkpoint.peft import PeftReader
from nemo_mm.checkpoint.plain_weights import PlainReader
from nemo_mm.checkpoint.reader import Reader
from nemo_mm.checkpoint.weight_files import Slices, check_shape
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, WeightSource, part_of
from nemo_mm.engine.quantization import Quantized, quantizer_for
from nemo_mm.engine.quantized_weight import QuantizedShard, stored_keys
from nemo_mm.engine.shards import Shape, Shard
from nemo_mm.engine.split_adapters import spread_up
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import WeightsError
from nemo_mm.models.family import PLAIN, family_of
from nemo_mm.models.lora_targets import adapter_rows
from nemo_mm.models.plain.module import has_grown
from nemo_mm.models.quantized_base import quantized_weights
from nemo_mm.models.weight_list import EMBEDDING, OUTPUT
from nemo_mm.utils.files import fingerprint
from nemo_mm.utils.workers import usable_cpus

log = logging.getLogger(__name__)
_ROWS_AT_ONCE = 8192
_MOST_THREADS = 16  # each holds one whole weight in float32
_MAY_START_AFRESH = ("new_rows", "head")


class WeightLoader:
    """The loader opens no file before it is needed, and reads only the slice that is asked for."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelConfig,
        cache_folder: Path,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.spec, self._settings, self._cache = spec, settings, cache_folder
        self._checkpoint = checkpoint
        self.stored = StoredTensors(checkpoint.folder) if checkpoint else None
        self._origins = [o for o in spec.origins if o.is_persistent or not checkpoint]
        self._readers: dict[int, Reader] = {}
        self._reading = threading.Lock()

    def is_stored(self, key: str) -> bool:
        shapes = self.stored.shapes if self.stored else {}
        return key in shapes or stored_keys(key)[0] in shapes

    def reader(self, key: str) -> Reader | None:
        """Return the weight's reader, or None if it is in the checkpoint or starts at random."""
        if self.is_stored(key):
            return None
        part = part_of(key)
        numbers = [at for at, origin in enumerate(self._origins) if part in origin.parts]
        for reader in map(self._reader, numbers):
            if reader.holds(key):
                return reader
        if self._checkpoint:
            raise WeightsError(f"The weight {key} is missing from {self._checkpoint.folder}.")
        if numbers and part not in _MAY_START_AFRESH:
            raise WeightsError(
                f"The weight {key} is missing from {self._origins[numbers[0]].source.name}. If "
                "that part was frozen, name the model that it came from in its `from_pretrained`."
            )
        return None

    def read(self, key: str, shape: Shape, slices: Slices = ()) -> Tensor:
        """Return the values that the model computes with: a quantised weight's are rounded."""
        slices = slices or tuple(slice(0, size) for size in shape)
        if key not in self._quantized:
            return self._read_dense(key, shape, slices)
        if is_transposed := self._quantized[key]:
            shape, slices = shape[::-1], slices[::-1]
        quantizer = quantizer_for(self.spec.quantization_bit, shape[-1])
        quantized = self._read_quantized(key, shape, slices)
        values = quantizer.dequantize(quantized, slices[-1], torch.float32)
        return values.T.contiguous() if is_transposed else values

    @cached_property
    def _quantized(self) -> dict[str, bool]:
        return quantized_weights(self.spec)

    def _read_quantized(self, key: str, shape: Shape, slices: Slices) -> Quantized:
        """Return the codes and scales of a slice, whose last axis is the one with the blocks.

        They are made on the host, so that no device's rounding changes a code.
        """
        quantizer, (*rows, columns) = quantizer_for(self.spec.quantization_bit, shape[-1]), slices
        with self._reading:
            if self.stored and self.is_stored(key):
                parts = zip(stored_keys(key), quantizer.kept(columns), strict=True)
                return Quantized(*(self.stored.read(name, (*rows, kept)) for name, kept in parts))
            is_random, is_transposed = self.reader(key) is None, self._quantized[key]
        needed = (*rows, quantizer.needed(columns))
        with nullcontext() if is_random else self._reading:  # readers are not made for threads
            if is_transposed:
                values = self._read_dense(key, shape[::-1], needed[::-1]).T
            else:
                values = self._read_dense(key, shape, needed)
        return quantizer.quantize(values, columns)

    def _read_dense(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        if self.stored and self._checkpoint and self.is_stored(key):
            check_shape(key, self.stored.shape(key), shape, str(self._checkpoint.folder))
            return self.stored.read(key, slices)
        if (reader := self.reader(key)) is None:
            return initial.initial_value(key, shape, self.spec, self._settings)[slices]
        is_plain = self.spec.family == PLAIN
        if key in (EMBEDDING, OUTPUT) or (is_plain and has_grown(self.spec, key, shape)):
            return _with_new_rows(reader, key, shape, slices)
        return reader.read(key, shape, slices)

    def fill(self, shards: Iterable[Shard]) -> None:
        """Copy their values into these shards. Each random weight is drawn once, in a thread."""
        to_draw: dict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            if self.is_stored(shard.key) or self.reader(shard.key):
                shard.data.copy_(self.read(shard.key, shard.whole_shape, shard.slices))
            else:
                to_draw[shard.key].append(shard)

        def draw(parts: list[Shard]) -> None:
            key, shape = parts[0].key, parts[0].whole_shape
            whole = initial.initial_value(key, shape, self.spec, self._settings)
            for shard in parts:
                shard.data.copy_(whole[shard.slices])

        # Each weight has its own generator, so the order of the threads changes no value.
        with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as threads:
            list(threads.map(draw, to_draw.values()))

    def fill_quantized(self, shards: Iterable[QuantizedShard]) -> None:
        """Copy their codes into these shards. A thread holds one shard's values at a time."""

        def fill(shard: QuantizedShard) -> None:
            quantized = self._read_quantized(shard.key, shard.whole_shape, shard.slices)
            for target, source in zip(shard.data, quantized, strict=True):
                target.copy_(source)

        with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as threads:
            list(threads.map(fill, shards))

    def carried_over(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the published model's weights that are never built, under their stored names."""
        for at, origin in enumerate(self._origins):
            if origin.kind == "transformers" and "llm" in origin.parts:
                try:
                    reader = cast(TransformersReader, self._reader(at))
                except WeightsError as error:
                    log.warning("The export lacks any weights that training never uses. %s", error)
                    return
                yield from ((name, reader.files.read(name)) for name in reader.carried_over())

    def expert_form(self) -> ExpertForm:
        """Return how the pretrained files hold their experts, or else how transformers does."""
        for at, origin in enumerate(self._origins if self.spec.decoder.num_moe_experts else ()):
            if origin.kind == "transformers" and "llm" in origin.parts:
                with suppress(WeightsError):  # a run that trained all weights can do without them
                    return cast(TransformersReader, self._reader(at)).expert_form
        return "fused" if self.spec.decoder.num_moe_experts else "separate"

    def is_changed(self, key: str) -> bool:
        """Return whether the checkpoint has this weight, or rounds it, or adds to it."""
        if key in self._quantized:
            return True
        is_adapted = self.spec.lora and self.spec.lora.rank_of(key.removesuffix(".weight"))
        return bool(is_adapted) or any(map(self.is_stored, (key, *_addends(key))))

    def merged(self, key: str, shape: Shape, slices: Slices = (), adapters: bool = True) -> Tensor:
        """Read a weight with its LoRA adapter and its new tokens' embedding deltas added."""
        slices = slices or tuple(slice(0, size) for size in shape)
        values, lora = self.read(key, shape, slices), self.spec.lora
        _, changes = _addends(key)
        if adapters and lora and lora.rank_of(layer := key.removesuffix(".weight")):
            if family_of(self.spec).is_transposed(self.spec, layer):
                values = values.float() + self._adapter_product(layer, shape[::-1], slices[::-1]).T
            else:
                values = values.float() + self._adapter_product(layer, shape, slices)
        if self.stored and self._checkpoint and self.is_stored(changes):
            values = values.to(torch.float32, copy=True)
            ids = self._checkpoint.vocabulary.trained_ids
            for token, change in zip(ids, self.stored.read(changes), strict=True):
                if slices[0].start <= token < slices[0].stop:
                    values[token - slices[0].start] += change[slices[1]]
        return values

    def _adapter_product(self, layer: str, shape: Shape, slices: Slices) -> Tensor:
        """Return a slice of what an adapter adds to a weight [outputs, inputs]."""
        lora = self.spec.lora
        assert lora is not None
        rank, takes = lora.rank_of(layer), adapter_rows(self.spec, layer, shape[0])
        ups = self.read(f"{layer}.lora.up", (shape[0], lora.rank), (slices[0], slice(0, lora.rank)))
        ups = spread_up(ups, None if takes is None else takes[slices[0]])
        downs = self.read(f"{layer}.lora.down", (rank, shape[1]), (slice(0, rank), slices[1]))
        return lora.scale * ups.float() @ downs.float()

    def identity(self, parts: set[str] | None = None) -> str:
        """Return a fingerprint that changes whenever a weight of these parts would."""
        parts = parts or set(self.spec.parts())
        numbers = [at for at, origin in enumerate(self._origins) if parts & set(origin.parts)]
        digests = [[self._origins[at].parts, self._reader(at).digest()] for at in numbers]
        is_random = not all(map(self.spec.origin_of, parts))
        settings = self._settings
        lora = settings.peft.lora_tuning
        draw = [
            settings.seed,
            settings.init_method_std,
            lora.column_init_method,
            lora.row_init_method,
        ]
        bits = self.spec.quantization_bit if "llm" in parts else None
        return fingerprint([digests, is_random and draw, *([bits] if bits else [])])

    def _reader(self, number: int) -> Reader:
        if number not in self._readers:
            self._readers[number] = self._open(number)
        return self._readers[number]

    def _open(self, number: int) -> Reader:
        origin = self._origins[number]
        reader = READERS[origin.kind](origin, self.spec, self._cache)
        recorded = self._checkpoint.manifest["referred"] if self._checkpoint else {}
        if self._checkpoint and any(
            recorded.get(reference_name(origin, part), digest := reader.digest()) != digest
            for part in origin.parts
        ):
            raise WeightsError(
                f"The weights in {origin.source.name} are not those that {self._checkpoint.folder} "
                "was trained with. It refers to them for its frozen parts; put the originals back."
            )
        return reader


def reference_name(origin: WeightSource, part: str) -> str:
    """Return the key of a weight source's digest in a checkpoint.

    It holds no path, so files may move.
    """
    return f"{part} from {origin.kind}"


def _addends(key: str) -> tuple[str, str]:
    changes = {EMBEDDING: "embedding.row_changes", OUTPUT: "output_layer.row_changes"}
    return f"{key.removesuffix('.weight')}.lora.up", changes.get(key, "")


def _with_new_rows(reader: Reader, key: str, shape: Shape, slices: Slices) -> Tensor:
    """Read a slice of an embedding that may have more vocab rows than its weight source.

    New tokens start near the mean vocab row, where they hardly disturb the softmax.
    """
    known, (wanted, columns) = reader.known_tokens, slices

    def old_rows(start: int, stop: int) -> Tensor:
        return reader.read(key, (known, shape[1]), (slice(start, min(stop, known)), columns))

    if wanted.stop <= known:
        return old_rows(wanted.start, wanted.stop)
    blocks = (old_rows(at, at + _ROWS_AT_ONCE).double() for at in range(0, known, _ROWS_AT_ONCE))
    sums = sum(torch.stack([b.sum(0), b.square().sum(0)]) for b in blocks)
    mean, squares = sums / known  # type: ignore[misc]
    std = (squares - mean.square()).clamp(min=0).sqrt()
    new_ids = range(max(wanted.start, known), wanted.stop)
    noise = torch.stack(
        [initial.normal(f"{key} {token}", shape[1:], 0)[columns] for token in new_ids]
    )
    old = [old_rows(wanted.start, known)] if wanted.start < known else []
    return torch.cat([*old, (mean + 0.01 * std * noise).float()])  # noise tells them apart


class RunReader(Reader):
    """This reads another run's weights, with its adapters merged."""

    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        super().__init__(origin, spec, cache)
        self._saved = saved = Checkpoint.open(Path(origin.source.name))
        self._weights = WeightLoader(saved.spec, saved.config.model, cache, saved)
        self.known_tokens = saved.vocabulary.size

    def digest(self) -> str:
        return fingerprint(self._saved.manifest)

    def holds(self, key: str) -> bool:
        if self._weights.is_changed(key):
            return True
        if part_of(key) in self._weights.spec.parts() and key != OUTPUT:
            self._weights.reader(key)  # checks that the weight source is still what that run used
        return part_of(key) == "projector"

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        if part_of(key) == "projector" and self._saved.spec.projector != self._spec.projector:
            raise WeightsError(
                f"{self._saved.folder} has another projector. Set model.mm_cfg.mm_mlp_adapter_type "
                "to match."
            )
        return self._weights.merged(key, shape, slices)


class RunAdapterReader(RunReader):
    """This reads another run's adapters unmerged, and what trained beside them."""

    def holds(self, key: str) -> bool:
        return self._weights.is_stored(key)


READERS: dict[str, type[Reader]] = {
    "transformers": TransformersReader,
    "module": PlainReader,
    "open_clip": OpenClipReader,
    "peft": PeftReader,
    "nemo": NemoReader,
    "run": RunReader,
    "run_adapter": RunAdapterReader,
}
