"""Wrap transformers' module as the one stage that Megatron's schedule and optimizer train."""

import inspect
import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, ModelSpec, part_of
from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import STATISTICS, HeadOutput
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.shards import Placement, place
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.encoders.adapters import attach_adapters
from nemo_mm.models.plain import module
from nemo_mm.models.plain.media import PlainMedia
from nemo_mm.models.plain.sequences import Unpacked, unpack
from nemo_mm.models.plain.settings import refusal
from nemo_mm.models.published.settings import published_of

log = logging.getLogger(__name__)
_CHUNK_LOGITS = 1 << 26
_FIELDS = ("log_probs", "mean_logits", "log_sum_squared_probs")
# Megatron builds no layer here, but its schedule needs a configuration that describes some.
_NO_LAYERS = DecoderSpec(
    num_layers=1,
    hidden_size=8,
    ffn_hidden_size=8,
    num_attention_heads=1,
    num_query_groups=1,
    kv_channels=8,
)


class PlainStage(MegatronModule):
    """It calls the module once for each sequence. Packed, they could see each other in silence.

    The module stays in evaluation mode, so no dropout or batch statistics depend on the layout.
    """

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False
    vp_stage = None

    def __init__(
        self, spec: ModelSpec, settings: ModelConfig, machine: Machine, media: MediaProcessor | None
    ) -> None:
        neutral = ModelConfig(gradient_accumulation_fusion=False)
        super().__init__(megatron_config(_NO_LAYERS, neutral, ParallelDims(), [1], machine))
        assert isinstance(media, PlainMedia) or not spec.tower
        self._spec, self._machine = spec, machine
        self._media = media if isinstance(media, PlainMedia) else None
        with machine.device:
            self.model = module.build_module(published_of(spec).config, machine.dtype)
            if spec.lora:
                names = map(module.own_name, spec.lora.others)
                dropout = settings.peft.lora_tuning.adapter_dropout
                attach_adapters(map(self.model.get_submodule, names), spec.lora, dropout)
            self.head = None
            if spec.scores:
                width = self.model.get_output_embeddings().in_features
                self.head = nn.Linear(width, spec.scores, bias=False)
        self._set_precision()
        if settings.activations_checkpoint_granularity == "full":
            self._recompute_layers()
        self._keeps_rows = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self._is_seq2seq = bool(self.model.config.is_encoder_decoder)
        self._positions = spec.decoder.max_positions

    def place_weights(self, trained: set[str]) -> dict[Tensor, Placement]:
        """Name every parameter and stored buffer, and let those of the `trained` parts train."""
        skeleton = module.skeleton_of(self._spec)
        named = {skeleton.key(name): tensor for name, tensor in module.stored_tensors(self.model)}
        named |= {"head.weight": self.head.weight} if self.head else {}
        for key, tensor in named.items():
            if isinstance(tensor, nn.Parameter):
                is_used = not module.is_for_sound(module.own_name(key))
                tensor.requires_grad = (
                    part_of(key) in trained and is_used and tensor.is_floating_point()
                )
        return {t: place(key, module.shape_of(t), None, 0, 1) for key, t in named.items()}

    def train(self, mode: bool = True) -> "PlainStage":
        super().train(False)
        self.training = mode
        for name, layer in self.model.named_modules():
            if name.endswith(".lora"):
                layer.train(mode)
        return self

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take nothing, as no stage comes before this one."""

    def forward(self, batch: DeviceBatch) -> HeadOutput:
        assert batch.cache is None, "generation goes through `continue_prompt`"
        # With no sample, or none that reaches a trained weight, the loss still needs a graph.
        nothing = torch.zeros(0, device=batch.device, requires_grad=torch.is_grad_enabled())
        if self.head is not None:
            scores = [self._scores(sequence, batch) for sequence in unpack(batch.host)]
            empty = nothing.view(0, self._spec.scores)
            return HeadOutput.of(batch, scores=torch.cat([empty, *scores]))
        names = _FIELDS if batch.outputs & STATISTICS else _FIELDS[:1]
        scored, whole = [nothing.view(0, len(names))], []
        for sequence in unpack(batch.host):
            logits = self._logits(sequence, batch)
            if "logits" in batch.outputs:
                whole.append(logits.float())
            if batch.outputs - {"logits"}:
                scored += _score_in_chunks(logits, batch.put(sequence.targets), len(names) > 1)
        fields = dict(zip(names, torch.cat(scored).unbind(1), strict=True))
        fields = {n: value if n == "log_probs" else value.detach() for n, value in fields.items()}
        fields["logits"] = torch.cat(whole or [nothing.view(0, self._vocabulary)])
        return HeadOutput.of(batch, **{n: fields[n] for n in fields if n in batch.outputs})

    @torch.no_grad()
    def continue_prompt(
        self, batch: MicroBatch, choose: Callable[[Tensor], int | None], most_tokens: int
    ) -> None:
        """Generate from one prompt. `choose` turns logits into a token, or into None to end.

        Transformers' own loop runs, as only it knows each model's cache and positions.
        """
        from transformers import GenerationConfig

        self.eval()
        (sequence,), prompt = unpack(batch), DeviceBatch(batch, self._machine.device)
        inputs, generation = self._inputs(sequence, prompt), published_of(self._spec).generation
        if self._is_seq2seq and generation.get("forced_bos_token_id") is not None:  # as in BART
            start = [self._decoder_start, generation["forced_bos_token_id"]]
            inputs["decoder_input_ids"] = prompt.put(np.array([start]))
        used = inputs["decoder_input_ids" if self._is_seq2seq else "input_ids"].shape[1]
        room = min(most_tokens, self._positions - used + 1) if self._positions else most_tokens
        has_ended = torch.zeros(1, dtype=torch.bool, device=prompt.device)

        def force(_: Tensor, logits: Tensor) -> Tensor:
            token = None if has_ended else choose(logits[0])
            has_ended.fill_(token is None)
            return torch.zeros_like(logits).index_fill_(1, prompt.put(np.array([token or 0])), 1)

        start_id = {"decoder_start_token_id": self._decoder_start} if self._is_seq2seq else {}
        self.model.generation_config = GenerationConfig(**start_id)
        self.model.generate(
            **inputs,
            max_new_tokens=room,
            logits_processor=[force],
            stopping_criteria=[lambda *_, **__: has_ended],
        )
        if not has_ended:
            log.warning(
                "An answer is cut at the last of the model's %d positions.", self._positions
            )

    @torch.no_grad()
    def check_is_causal(self) -> None:
        """Refuse a model whose tokens see later ones. It would learn to copy its targets."""
        self.eval()
        logits, size = [], self._vocabulary
        batch = DeviceBatch(collate([]), self._machine.device)
        for last in (size // 3, size // 4):
            tokens = np.array([size // 5, size // 6, size // 7, last])
            logits.append(self._logits(Unpacked(tokens, np.arange(4), tokens, []), batch).float())
        changes = (logits[0] - logits[1]).square().mean(1).sqrt()
        # Among experts, a token's products may round differently beside other tokens.
        rounding = 8 * torch.finfo(self._machine.dtype).eps * logits[0].square().mean().sqrt()
        if changes[:-1].max() > rounding + changes[-1] / 1000:
            raise ConfigError(
                f"In {type(self.model).__name__}, a token sees the later ones, so it cannot learn "
                "to predict them. Choose a causal language model, or an encoder-decoder."
            )

    @property
    def _vocabulary(self) -> int:
        return self._spec.decoder.vocab_size

    @property
    def _decoder_start(self) -> int:
        return int(self._spec.extra["decoder_start"])

    def _inputs(self, sequence: Unpacked, batch: DeviceBatch) -> dict[str, Tensor]:
        tokens, arrays = sequence.tokens, {}
        if self._is_seq2seq:  # the encoder's last token stands before the first target
            tokens, answer = np.split(tokens, [sequence.rows[0] + 1])
            arrays["decoder_input_ids"] = np.append(self._decoder_start, answer)[None]
        if self._positions and len(tokens) > self._positions:
            raise DataError(
                f"A prompt has {len(tokens)} tokens, and the model {self._positions} positions."
            )
        if self._media:
            kinds = [batch.host.media[at].kind for at in sequence.media]
            pixels = [batch.host.pixels[at] for at in sequence.media]
            arrays |= self._media.model_inputs(tokens, kinds, pixels)
        else:
            arrays |= {"input_ids": tokens[None], "attention_mask": np.ones_like(tokens)[None]}
        inputs = {name: batch.put(array) for name, array in arrays.items()}
        # Pixels take the model's precision. Lists of numbers, such as seconds, keep theirs.
        return {
            name: value.to(self._machine.dtype)
            if value.is_floating_point() and value.ndim > 1
            else value
            for name, value in inputs.items()
        }

    def _logits(self, sequence: Unpacked, batch: DeviceBatch) -> Tensor:
        """Return the module's own logits [targets, vocabulary], with any cap or scale of its."""
        inputs, rows = self._inputs(sequence, batch), self._rows(sequence, batch)
        if self._keeps_rows:
            return self.model(**inputs, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(**inputs, use_cache=False).logits[0].index_select(0, rows)

    def _rows(self, sequence: Unpacked, batch: DeviceBatch) -> Tensor:
        return batch.put(sequence.rows - (sequence.rows[0] if self._is_seq2seq else 0))

    def _scores(self, sequence: Unpacked, batch: DeviceBatch) -> Tensor:
        """Return [targets, scores], from the hidden states that the output layer would get."""
        seen: list[Tensor] = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0][0])
            return arguments[0][:, -1:].detach()  # the logits are of no use

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self.model(**self._inputs(sequence, batch), use_cache=False)
        assert self.head is not None
        return self.head(seen[0].index_select(0, self._rows(sequence, batch))).float()

    def _set_precision(self) -> None:
        """Give all parameters one type, as the optimizer needs. Buffers get the model's choice."""
        dtype = self._machine.dtype
        if dtype == torch.float16 and self.model._keep_in_fp32_modules:
            raise refusal(
                "trainer.precision=16",
                type(self.model).__name__,
                "overflows in float16",
                "Set it to bf16 or 32",
            )
        for parameter in self.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype).contiguous()
        exact = self.model._keep_in_fp32_modules_strict or ()
        for name, buffer in self.model.named_buffers():
            if buffer.is_floating_point() and any(re.search(pattern, name) for pattern in exact):
                buffer.data = buffer.data.float()

    def _recompute_layers(self) -> None:
        """Recompute the layers that transformers would. Its own switch needs training mode."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        layers = [
            one for one in self.model.modules() if isinstance(one, GradientCheckpointingLayer)
        ]
        if not layers:
            raise refusal(
                "model.activations_checkpoint_granularity=full",
                type(self.model).__name__,
                "has no layers that can be recomputed",
                "Remove the key, and set model.parallel_layout=manual",
            )
        for layer in layers:
            vars(layer)["forward"] = partial(_recomputed, layer.forward)


def _recomputed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*arguments, **options)
    return checkpoint(partial(function, **options), *arguments, use_reentrant=False)


def _score_in_chunks(logits: Tensor, targets: Tensor, with_statistics: bool) -> list[Tensor]:
    """Score the targets. Only one chunk's logits are held in float32 at any time."""
    rows = max(_CHUNK_LOGITS // logits.shape[1], 1)
    chunks = zip(logits.split(rows), targets.split(rows), strict=True)
    return [_recomputed(_score, *chunk, with_statistics) for chunk in chunks]


def _score(logits: Tensor, targets: Tensor, with_statistics: bool) -> Tensor:
    """Return [targets, fields], in the order of `_FIELDS`."""
    log_probs = logits.float().log_softmax(1)
    columns = [log_probs.gather(1, targets[:, None])[:, 0]]
    if with_statistics:
        with torch.no_grad():
            columns += [logits.float().mean(1), (2 * log_probs).logsumexp(1)]
    return torch.stack(columns, 1)
