"""Read the weights of a model on the plain route, by letting transformers load its files."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_mm.checkpoint.reader import Reader
from nemo_mm.checkpoint.weight_files import Slices, WeightFiles, check_shape
from nemo_mm.config.model_spec import part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import UserError, WeightsError, first_line
from nemo_mm.models.family import family_of
from nemo_mm.models.plain import module
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import write_json

log = logging.getLogger(__name__)


class PlainReader(Reader):
    """Only transformers knows how each model's files are renamed, fused and tied.

    It maps the files into memory, and copies only the tensors that it converts.
    """

    def holds(self, key: str) -> bool:
        return part_of(key) != "head" or self._name(key) in self._stored

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        name = self._name(key)
        tensor = self._stored.read(name) if part_of(key) == "head" else self._loaded[name]
        check_shape(name, module.shape_of(tensor), shape, self.origin.source.name)
        return tensor.reshape(shape)[slices]

    def _name(self, key: str) -> str:
        return family_of(self._spec).weight_map(self._spec).module_name(key)

    @cached_property
    def _stored(self) -> WeightFiles:
        return self._files()

    @cached_property
    def _loaded(self) -> dict[str, Tensor]:
        source, ours = self.origin.source, module.skeleton_of(self._spec).model
        stored = self._stored
        dense = [name for name in stored.names() if name not in stored.quantized]
        dtype = stored.read(max(dense, key=lambda name: math.prod(stored.shape(name)))).dtype
        try:
            with _quietly(), self._dense_folder(ours, dtype) as folder:
                model, report = type(ours).from_pretrained(
                    folder,
                    config=module.config_from(module.config_values(self._spec)),
                    dtype=dtype,
                    ignore_mismatched_sizes=True,  # they are named below
                    output_loading_info=True,
                )
        except UserError:
            raise
        except Exception as error:  # each conversion raises its own kinds
            raise WeightsError(
                f"transformers cannot load {source.name}: {first_line(error)}."
            ) from error
        self._check_report(report)
        tensors: dict[str, Tensor] = model.state_dict()
        self._check_ties(ours, tensors)
        return tensors

    @contextmanager
    def _dense_folder(self, ours: Any, dtype: torch.dtype) -> Iterator[Path]:
        """Yield a folder with dense weights. Quantised ones go to temporary files, one by one.

        Those files stay mapped after they are deleted, so the dense model takes disk, not memory.
        """
        stored = self._stored
        if not stored.quantized:
            yield self.origin.source.weight_files()[0].parent
            return
        # bitsandbytes has turned GPT-2's [inputs, outputs] into [outputs, inputs].
        layers = ours.named_modules()
        transposed = [f".{name}.weight" for name, one in layers if module.is_transposed(one)]
        places = {name: f"{at}.safetensors" for at, name in enumerate(stored.names())}
        self._cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self._cache, ignore_cleanup_errors=True) as folder:
            for name, file in places.items():
                tensor = stored.read(name)
                if name in stored.quantized:
                    is_transposed = any(own.endswith(f".{name}") for own in transposed)
                    tensor = (tensor.T if is_transposed else tensor).to(dtype)
                save_file({name: tensor.contiguous()}, Path(folder, file), {"format": "pt"})
            index = {"metadata": {}, "weight_map": places}
            write_json(Path(folder, "model.safetensors.index.json"), index)
            write_json(Path(folder, "config.json"), module.config_values(self._spec))
            yield Path(folder)

    def _check_report(self, report: dict[str, Any]) -> None:
        """Refuse weights that transformers would draw at random, and name those that it drops."""
        origin = self.origin.source.name
        misshapen = [name for name, *_ in report["mismatched_keys"]]
        for names, cause in (
            (report["missing_keys"], "lacks"),
            (misshapen, "has other shapes for"),
        ):
            if names:
                raise WeightsError(
                    f"{origin} {cause} {counted(len(names), 'weight')} of its model, such as "
                    f"{min(names)}. Check that config.json belongs to these files."
                )
        if surplus := set(report["unexpected_keys"]) - {self._name("head.weight")}:
            log.warning(
                "%s has %s that transformers' model does not use, such as %s. An export "
                "will lack them.",
                *(origin, counted(len(surplus), "weight"), min(surplus)),
            )

    def _check_ties(self, ours: Any, tensors: dict[str, Tensor]) -> None:
        first_names: dict[int, str] = {}
        for name, weight in ours.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(id(weight), name)
            a, b = tensors[first], tensors[name]
            if a.data_ptr() != b.data_ptr() and not a.equal(b):
                raise WeightsError(
                    f"The config.json of {self.origin.source.name} ties {name} to {first}, but the "
                    "files hold different values. Set tie_word_embeddings to false there."
                )


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep transformers' progress bar and report, which every rank would print, out of the log."""
    from transformers.utils import logging as theirs

    level, shows_bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        theirs.set_verbosity(level)
        if shows_bars:
            theirs.enable_progress_bar()
