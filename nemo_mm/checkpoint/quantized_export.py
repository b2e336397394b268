"""Say how transformers must load the base of adapters that were trained on quantised weights."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from nemo_mm.checkpoint.hf import hf_rows
from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.engine.quantization import NF4_BLOCK
from nemo_mm.engine.shards import Shape
from nemo_mm.models.quantized_base import quantized_weights
from nemo_mm.models.weight_map import WeightMap

_OPTIONS = {4: "load_in_4bit=True, bnb_4bit_quant_type='nf4'", 8: "load_in_8bit=True"}


def note_on_base(
    spec: ModelSpec, shapes: Mapping[str, Shape], names: WeightMap, is_written: bool
) -> str:
    """Return the sentences for an adapter's user. `is_written`: the export has the base too."""
    if not (bits := spec.quantization_bit):
        return ""
    trained = f" It was trained on a base in {bits} bits."
    if is_written:
        return f"{trained} The folder `base` has those weights, dequantised: load it as it is."
    config = bitsandbytes_config(spec, shapes, names)
    note = f"{trained} Load the base with `quantization_config={config}`."
    if difference := _difference(spec, shapes):
        note += f" transformers then {difference}, so only a merged export equals the run."
    return note


def _difference(spec: ModelSpec, shapes: Mapping[str, Shape]) -> str | None:
    """Say what transformers would do otherwise than training did, if anything."""
    quantized = quantized_weights(spec)
    if spec.quantization_bit == 8:
        return "rounds the activations too"
    if any(".experts." in key for key in quantized):
        return "may leave the experts as they are"
    widths = (shapes[key][0 if is_transposed else -1] for key, is_transposed in quantized.items())
    return "lets blocks span two rows" if any(width % NF4_BLOCK for width in widths) else None


def bitsandbytes_config(
    spec: ModelSpec, shapes: Mapping[str, Shape], names: WeightMap
) -> str | None:
    """Return the Python expression that quantises the layers that training did, and no others."""
    if not spec.quantization_bit:
        return None

    def modules(keys: Iterable[str]) -> set[str]:
        rows = (row for key in keys for row in hf_rows(spec, key, shapes[key][0]))
        return {names.module_name(row.name).removesuffix(".weight") for row in rows}

    quantized = quantized_weights(spec)
    matrices = (key for key, shape in shapes.items() if len(shape) == 2 and key not in quantized)
    dense = modules(key for key in matrices if part_of(key) != "adapter")
    with_codes = {parent for name in modules(quantized) for parent in _lineage(name)}
    # A whole tower has one name. A head that is tied to the embedding has no weight of its own.
    skipped = {next(n for n in _lineage(name) if n not in with_codes) for name in dense}
    skipped.add("lm_head")
    options = _OPTIONS[spec.quantization_bit]
    return f"BitsAndBytesConfig({options}, llm_int8_skip_modules={sorted(skipped)})"


def _lineage(name: str) -> list[str]:
    """List the names of the modules around this one, from the outermost to itself."""
    return list(accumulate(name.split("."), "{}.{}".format))
