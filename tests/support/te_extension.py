"""A torch stand-in for `transformer_engine_torch`, the compiled part of Transformer Engine.

Each function takes the arguments of the kernel that it is named after, in the pinned version. It
computes in float32, and asserts what the real kernel demands of its inputs.
"""

import enum
from collections import Counter
from functools import wraps
from types import ModuleType

import torch
import torch.nn.functional as F

CALLS = Counter()
"""How often each kernel has run in this process."""
CAST_SCALES = []
"""The scale of every cast to FP8, in order."""
_KERNELS = {}


def kernel(function):
    @wraps(function)
    def counted(*arguments, **options):
        CALLS[function.__name__] += 1
        return function(*arguments, **options)

    _KERNELS[function.__name__] = counted
    return function


def _fp8_type(dtype):
    return torch.float8_e5m2 if "E5M2" in dtype.name else torch.float8_e4m3fn


@kernel
@torch.no_grad()
def quantize(values, quantizer, out=None, noop_flag=None):
    """Cast to FP8 with one scale per tensor: the delayed one, or else that of these values."""
    if quantizer is None:
        return values
    fp8 = _fp8_type(quantizer.dtype)
    limit = torch.finfo(fp8).max
    largest = values.abs().max().float() if values.numel() else torch.zeros(())
    if hasattr(quantizer, "amax"):
        quantizer.amax.clamp_(min=largest)
        scale = quantizer.scale.clone()
    else:
        if quantizer.with_amax_reduction:
            group = quantizer._canonicalized_amax_reduction_group()
            torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, group)
        scale = limit / largest if largest else torch.ones(())
    CAST_SCALES.append(float(scale))
    data = (values.float() * scale).clamp(-limit, limit).to(fp8).view(torch.uint8)
    if out is None:
        out = quantizer.create_tensor_from_data(data, values.dtype, internal=quantizer.internal)
    out._data, out._scale_inv = data, scale.reciprocal().reshape(1)
    if quantizer.columnwise_usage:
        out._transpose, out._transpose_invalid = fp8_transpose(data), False
    return out


@kernel
def split_quantize(values, sizes, quantizers, **_):
    return list(map(quantize, values.split([int(size) for size in sizes]), quantizers))


@kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    data = torch.zeros(shape, dtype=torch.uint8)
    return quantizer.create_tensor_from_data(data, dtype, internal=quantizer.internal)


@kernel
def fp8_transpose(data, *_, **__):
    return data.movedim(-1, 0).contiguous()


@kernel
def fused_multi_row_padding(values, out, sizes, padded_sizes):
    """Copy each expert's rows to the start of its longer or shorter stretch of `out`."""
    out.zero_()
    stretches = out.split([int(size) for size in padded_sizes])
    for rows, stretch in zip(values.split([int(size) for size in sizes]), stretches, strict=True):
        stretch[: len(rows)] = rows[: len(stretch)]


_KERNELS["fused_multi_row_unpadding"] = fused_multi_row_padding


def _matrix(operand):
    """Return an operand of a product in float32, with its leading dimensions."""
    if not hasattr(operand, "_scale_inv"):
        assert operand.is_contiguous()
        return operand.float()
    data = operand._transpose.movedim(0, -1) if operand._data is None else operand._data
    assert data.shape[-1] % 16 == 0 and data.shape[:-1].numel() % 8 == 0, "FP8 needs aligned sizes"
    return data.view(_fp8_type(operand._fp8_dtype)).float() * operand._scale_inv


def _product(a, transposes_a, b, transposes_b):
    """cuBLAS counts by columns, so in torch's terms this is b times a."""
    a, b = _matrix(a).flatten(0, -2), _matrix(b)
    return (b.flatten(0, -2).T if transposes_b else b) @ (a.T if transposes_a else a)


@kernel
def generic_gemm(a, transposes_a, b, transposes_b, out, quantizer, out_type, bias, *rest, **_):
    from transformer_engine.pytorch.constants import TE_DType_To_Torch

    _, with_gelu, _, is_backward, _, _, accumulates, _ = rest
    assert quantizer is None and not with_gelu
    result, bias_gradient = _product(a, transposes_a, b, transposes_b), None
    if bias is not None and is_backward:
        bias_gradient = _matrix(b).flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        out = result.to(a.dtype if out_type is None else TE_DType_To_Torch[out_type])
    else:
        CALLS["accumulating_gemm"] += accumulates
        out.copy_(out + result if accumulates else result)
    return out, bias_gradient, None, None


@kernel
def te_general_grouped_gemm(lefts, transposes_a, rights, transposes_b, outs, _, sizes, *rest):
    biases, _, is_one_output, _, _, _, _, accumulates, *_ = rest
    assert not any(bias.numel() for bias in biases)
    outs = outs[0].split([int(size) for size in sizes]) if is_one_output else outs
    for a, b, out in zip(lefts, rights, outs, strict=True):
        result = _product(a, transposes_a, b, transposes_b)
        out.copy_(out + result if accumulates else result)
    return biases


def _normalise(values, weight, bias, epsilon, is_zero_centred):
    weight = weight.float() + is_zero_centred
    if bias is None:
        return F.rms_norm(values.float(), weight.shape, weight, epsilon)
    return F.layer_norm(values.float(), weight.shape, weight, bias.float(), epsilon)


def _gradients(function, inputs, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    return torch.autograd.grad(output, leaves, upstream.to(output.dtype).view(output.shape))


@kernel
def layernorm_fwd(values, weight, bias, epsilon, out, quantizer, out_type, margin, is_zero_centred):
    assert values.is_contiguous()
    output = _normalise(values, weight, bias, epsilon, is_zero_centred).to(values.dtype)
    # In the place of each row's statistics goes epsilon, from which the backward pass redoes them.
    statistics = torch.full((values.shape[:-1].numel(),), epsilon)
    return quantize(output, quantizer), None if bias is None else statistics, statistics


@kernel
def rmsnorm_fwd(values, weight, *rest):
    return layernorm_fwd(values, weight, None, *rest)


@kernel
def layernorm_bwd(upstream, values, mean, statistics, weight, margin, is_zero_centred):
    def forward(*leaves):
        return _normalise(*leaves, float(statistics[0]), is_zero_centred)

    return _gradients(forward, [values, weight, torch.zeros_like(weight)], upstream)


@kernel
def rmsnorm_bwd(upstream, values, statistics, weight, margin, is_zero_centred):
    def forward(*leaves):
        return _normalise(*leaves, None, float(statistics[0]), is_zero_centred)

    return _gradients(forward, [values, weight], upstream)


@kernel
def get_fused_attn_backend(request):
    """cuDNN has no dropout under a mask that is aligned bottom right."""
    return (-1, "dropout") if request.dropout and request.bottom_right_diagonal else (1, "")


def _attend(query, key, value, cu_seqlens_q, cu_seqlens_kv, scale, window, is_bottom_right):
    assert (cu_seqlens_q[-1], cu_seqlens_kv[-1]) == (len(query), len(key))
    outputs = []
    for at in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*bounds[at : at + 2]) for bounds in (cu_seqlens_q, cu_seqlens_kv))
        q, k, v = (x.transpose(0, 1).float() for x in (query[queries], key[keys], value[keys]))
        places = torch.arange(q.shape[1]) + (k.shape[1] - q.shape[1] if is_bottom_right else 0)
        distance = places[:, None] - torch.arange(k.shape[1])
        visible = (distance >= -window[1]) & ((distance <= window[0]) | (window[0] < 0))
        output = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


@kernel
def fused_attn_fwd(longest_query, longest_key, is_training, scale, dropout, *rest):
    window, is_bottom_right, cu_seqlens_q, cu_seqlens_kv, *heads = rest[7:14]
    assert not dropout
    assert longest_query >= cu_seqlens_q.diff().max() and longest_key >= cu_seqlens_kv.diff().max()
    output = _attend(*heads, cu_seqlens_q, cu_seqlens_kv, scale, window, is_bottom_right)
    return [output, torch.zeros(1), torch.zeros(2)]  # the softmax's statistics and the generator


@kernel
def fused_attn_bwd(longest_query, longest_key, scale, *rest):
    window, is_bottom_right, _, cu_seqlens_q, cu_seqlens_kv, *heads, _, upstream = rest[11:21]

    def forward(*leaves):
        return _attend(*leaves, cu_seqlens_q, cu_seqlens_kv, scale, window, is_bottom_right)

    return [*_gradients(forward, heads, upstream), None, None]


@kernel
def convert_thd_to_bshd(rows, bounds, count, longest):
    padded = rows.new_zeros(count, longest, *rows.shape[1:])
    for at, segment in enumerate(rows.split(bounds.diff().tolist())):
        padded[at, : len(segment)] = segment
    return padded


@kernel
def convert_bshd_to_thd(padded, bounds, total):
    return torch.cat([rows[:length] for rows, length in zip(padded, bounds.diff(), strict=True)])


class _OpenEnum(type):
    """An enumeration that has whichever member it is asked for."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)


class Extension(ModuleType):
    """Transformer Engine names hundreds of things as it is imported. Only calling one fails."""

    def __init__(self):
        super().__init__("transformer_engine_torch")
        vars(self).update(_KERNELS)
        types = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1"
        self.DType = enum.IntEnum("DType", [f"k{name}" for name in f"{types} Float8UE5M3".split()])
        forward = [f"GEMM{n}_{role}" for n in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")]
        backward = [f"GRAD_{role}{n}" for n in (1, 2, 3) for role in ("OUTPUT", "INPUT")]
        self.FP8FwdTensors = enum.IntEnum("FP8FwdTensors", forward, start=0)
        self.FP8BwdTensors = enum.IntEnum("FP8BwdTensors", backward, start=0)
        self.NVTE_Fused_Attn_Backend = enum.IntEnum(
            "NVTE_Fused_Attn_Backend",
            {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2},
        )
        self.FP8TensorMeta = type("FP8TensorMeta", (), {})
        self.get_cudnn_version = lambda: 92400
        self.get_cublasLt_version = lambda: 130100

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*arguments, **options):
            raise NotImplementedError(f"transformer_engine_torch.{name} has no stand-in")

        setattr(self, name, _OpenEnum(name, (), {}) if name[0].isupper() else missing)
        return getattr(self, name)
