"""Some files hold all of a layer's experts in two tensors. We read and write them one by one.

`gate_up_proj` is [experts, 2 x inner, hidden], the gate first, and `down_proj` is [experts, hidden,
inner]. Qwen3-VL's published files have the last two axes of both swapped.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from nemo_mm.checkpoint.weight_files import WeightFiles, check_shape
from nemo_mm.config.model_spec import DecoderSpec

ExpertForm = Literal["separate", "fused", "transposed"]
_MEMBERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FUSED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")
_SEPARATE = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")


@dataclass(frozen=True)
class _Member:
    """This is one matrix of one expert, which is read from the fused tensor when it is used."""

    fused: Any
    expert: int
    number: int
    is_transposed: bool
    shape: tuple[int, int]

    def __getitem__(self, slices: Any) -> Tensor:
        matrix = self.fused[self.expert : self.expert + 1][0]
        matrix = matrix.T if self.is_transposed else matrix
        return matrix.narrow(0, self.number * self.shape[0], self.shape[0])[slices]


def separate_experts(
    files: WeightFiles, decoder: DecoderSpec, is_carried_over: Callable[[str], bool]
) -> ExpertForm:
    """Let the files show fused experts as `experts.N.gate_proj.weight`, and return their form."""
    form: ExpertForm = "separate"
    inner, hidden, count = decoder.ffn_hidden_size, decoder.hidden_size, decoder.num_moe_experts
    names = [name for name in files.names() if count and not is_carried_over(name)]
    for match in filter(None, map(_FUSED.fullmatch, names)):
        name, members = match[0], _MEMBERS[match[2]]
        shape = (hidden, inner) if match[2] == "down_proj" else (inner, hidden)
        whole = (count or 0, len(members) * shape[0], shape[1])
        # As in transformers, only the shape tells, so a square matrix counts as not transposed.
        is_transposed = files.shape(name) == (whole[0], whole[2], whole[1]) != whole
        if not is_transposed:
            check_shape(name, files.shape(name), whole, files.origin)
        form = "transposed" if is_transposed or form == "transposed" else "fused"
        fused = files.tensors.pop(name)
        files.tensors |= {
            f"{match[1]}.{expert}.{member}.weight": _Member(fused, expert, at, is_transposed, shape)
            for expert in range(whole[0])
            for at, member in enumerate(members)
        }
    return form


def in_form(
    tensors: Iterable[tuple[str, Tensor]], decoder: DecoderSpec, form: ExpertForm
) -> Iterator[tuple[str, Tensor]]:
    """Pass transformers' tensors on, with each layer's experts fused if the form says so."""
    waiting: dict[str, list[Tensor]] = {}
    for name, tensor in tensors:
        if form == "separate" or not (match := _SEPARATE.fullmatch(name)):
            yield name, tensor
            continue
        kind = next(kind for kind, members in _MEMBERS.items() if match[3] in members)
        fused_name, count = f"{match[1]}.{kind}", decoder.num_moe_experts or 0
        waiting.setdefault(fused_name, []).append(tensor)  # they come in the order of their rows
        if len(waiting[fused_name]) == count * len(_MEMBERS[kind]):
            fused = torch.cat(waiting.pop(fused_name)).unflatten(0, (count, -1))
            is_swapped = form == "transposed" and fused.shape[1] != fused.shape[2]
            yield fused_name, fused.mT.contiguous() if is_swapped else fused
