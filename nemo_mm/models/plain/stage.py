"""Wrap transformers' module as the one stage that Megatron's schedule and optimizer train."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, ModelSpec, part_of
from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.sample import Ids
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.quantized_weight import deferred_matrices
from nemo_mm.engine.shards import Placement, place
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.encoders.adapters import attach_adapters
from nemo_mm.models.plain import module, sizes
from nemo_mm.models.plain.media import Arrays, PlainMedia
from nemo_mm.models.plain.scoring import head_fields, recomputed
from nemo_mm.models.plain.sequences import Unpacked, of_like_length, stacked, unpack
from nemo_mm.models.plain.settings import refusal
from nemo_mm.models.published.settings import published_of

log = logging.getLogger(__name__)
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
    """It never packs sequences, as they could see each other in silence.

    A sequence with media gets a call of its own. Those of a text model are padded on the right.
    The module stays in evaluation mode, so no dropout or batch statistics depend on the layout.
    """

    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False
    vp_stage = None

    def __init__(
        self,
        spec: ModelSpec,
        vocabulary_size: int,
        settings: ModelConfig,
        machine: Machine,
        media: MediaProcessor | None,
    ) -> None:
        neutral = ModelConfig(gradient_accumulation_fusion=False)
        super().__init__(megatron_config(_NO_LAYERS, neutral, ParallelDims(), [1], machine))
        assert isinstance(media, PlainMedia) or not spec.tower
        self._spec, self._vocabulary, self._machine = spec, vocabulary_size, machine
        self._media = media if isinstance(media, PlainMedia) else None
        with machine.device, deferred_matrices(bool(spec.quantization_bit)):
            self.model = module.build_module(
                module.config_values(spec, vocabulary_size), machine.dtype
            )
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
        arguments = inspect.signature(self.model.forward).parameters
        self._keeps_rows = "logits_to_keep" in arguments
        self._repeats_features = "mm_encoder_outputs" in arguments
        self._is_seq2seq = bool(self.model.config.is_encoder_decoder)
        self._pads = False  # until `try_out` has seen that it may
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
        sequences = list(unpack(batch.host))
        if self.head is not None:
            scores = [self._scores(sequence, batch) for sequence in sequences]
            empty = nothing.view(0, self._spec.scores)
            return HeadOutput.of(batch, scores=torch.cat([empty, *scores]))
        alone = [[at] for at in range(len(sequences))]
        logits: dict[int, Tensor] = {}
        for group in of_like_length(sequences) if self._pads else alone:
            found = self._logits([sequences[at] for at in group], batch)
            logits.update(zip(group, found, strict=True))
        in_order = (logits[at] for at in sorted(logits))
        empty = nothing.view(0, self._vocabulary).to(self._machine.dtype)
        return HeadOutput.of(batch, **head_fields([*in_order, empty], batch))

    @torch.no_grad()
    def continue_prompt(
        self,
        batch: MicroBatch,
        choose: Callable[[Tensor], list[int | None]],
        most_tokens: int,
        count: int,
    ) -> None:
        """Generate `count` completions. `choose` turns their logits into tokens, or None to end.

        Transformers' own loop runs, as only it knows each model's cache and positions.
        """
        from transformers import GenerationConfig

        self.eval()
        (sequence,), prompt = unpack(batch), DeviceBatch(batch, self._machine.device)
        inputs, generation = self._inputs([sequence], prompt), published_of(self._spec).generation
        if self._is_seq2seq and generation.get("forced_bos_token_id") is not None:  # as in BART
            start = [self._decoder_start, generation["forced_bos_token_id"]]
            inputs["decoder_input_ids"] = prompt.put(np.array([start]))
        used = inputs["decoder_input_ids" if self._is_seq2seq else "input_ids"].shape[1]
        room = min(most_tokens, self._positions - used + 1) if self._positions else most_tokens
        copies = count
        if sequence.media and not (self._repeats_features or self._is_seq2seq):
            # `generate` would repeat images A, B as A, A, B, B, which no prompt shows.
            inputs, copies = {name: torch.cat([one] * count) for name, one in inputs.items()}, 1
        has_ended = torch.zeros(count, dtype=torch.bool, device=prompt.device)

        def force(_: Tensor, logits: Tensor) -> Tensor:
            tokens = [None] * count if has_ended.all() else choose(logits)
            has_ended.copy_(prompt.put(np.array([token is None for token in tokens])))
            chosen = prompt.put(np.array([[token or 0] for token in tokens]))
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        start_id = {"decoder_start_token_id": self._decoder_start} if self._is_seq2seq else {}
        self.model.generation_config = GenerationConfig(**start_id)
        self.model.generate(
            **inputs,
            max_new_tokens=room,
            do_sample=copies > 1,  # else it would refuse several; `force` leaves it no choice
            num_return_sequences=copies,
            logits_processor=[force],
            stopping_criteria=[lambda *_, **__: has_ended],
        )
        if not has_ended.all():
            log.warning(
                "An answer is cut at the last of the model's %d positions.", self._positions
            )

    @torch.no_grad()
    def try_out(self) -> None:
        """Refuse a model whose tokens see later ones, and pad only where that changes nothing."""
        self.eval()
        size, batch = self._vocabulary, DeviceBatch(collate([]), self._machine.device)

        def probe(*divisors: int, first_row: int) -> Unpacked:
            return Unpacked(size // np.array(divisors), np.arange(first_row, len(divisors)), [])

        probes = [probe(5, 6, 7, 8, last, first_row=2) for last in (3, 4)]
        probes.append(probe(9, 7, 5, first_row=1))
        first, second, short = (self._logits([one], batch)[0].float() for one in probes)
        # A token's products may round differently beside other tokens.
        rounding = max(8 * torch.finfo(self._machine.dtype).eps, 1e-5) * _largest_rms(first)
        if _largest_rms((first - second)[:-1]) > rounding + _largest_rms(first - second) / 1000:
            raise ConfigError(
                f"In {type(self.model).__name__}, a token sees the later ones, so it cannot learn "
                "to predict them. Choose a causal language model, or an encoder-decoder."
            )
        # The experts of an encoder-decoder may have a capacity, which a call's tokens share.
        if not (self._media or (self._is_seq2seq and sizes.has_experts(self.model.config))):
            self._pads = _largest_rms(self._logits(probes, batch)[2].float() - short) <= rounding

    @property
    def _decoder_start(self) -> int:
        return int(self._spec.extra["decoder_start"])

    def _inputs(self, sequences: Sequence[Unpacked], batch: DeviceBatch) -> dict[str, Tensor]:
        first, *others = (self._arrays(sequence, batch) for sequence in sequences)
        if others:
            first = {name: stacked([one[name] for one in (first, *others)]) for name in first}
        inputs = {name: batch.put(array) for name, array in first.items()}
        # Pixels take the model's precision. Lists of numbers, such as seconds, keep theirs.
        pixels = [name for name, x in inputs.items() if x.is_floating_point() and x.ndim > 1]
        return inputs | {name: inputs[name].to(self._machine.dtype) for name in pixels}

    def _arrays(self, sequence: Unpacked, batch: DeviceBatch) -> Arrays:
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
        return arrays

    def _logits(self, sequences: Sequence[Unpacked], batch: DeviceBatch) -> Sequence[Tensor]:
        """Return each sequence's [targets, vocabulary], with any cap or scale of the module's."""
        first = sequences[0]  # with media, it is the only one
        sampled = first.rows[:-1] + 1
        if self._media and len(places := sampled[self._media.marks_media(first.tokens[sampled])]):
            return self._with_tokens_as_text(first, places, batch)
        inputs, rows = self._inputs(sequences, batch), list(map(self._rows, sequences))
        if self._keeps_rows:
            kept = np.unique(np.concatenate(rows))
            inputs["logits_to_keep"], rows = batch.put(kept), list(map(kept.searchsorted, rows))
        logits = self.model(**inputs, use_cache=False).logits
        chosen = np.concatenate([at * logits.shape[1] + own for at, own in enumerate(rows)])
        logits = logits.flatten(0, 1)
        if len(chosen) < len(logits):
            logits = logits.index_select(0, batch.put(chosen))
        return logits.split(list(map(len, rows)))

    def _with_tokens_as_text(
        self, sequence: Unpacked, places: Ids, batch: DeviceBatch
    ) -> Sequence[Tensor]:
        """Run a sequence whose completion holds a media token, for which there are no features.

        The module finds media by their ids, so it is given another id, and then the true embedding.
        """
        tokens, embedding = sequence.tokens.copy(), self.model.get_input_embeddings()
        rows = embedding(batch.put(tokens[places][None]))
        tokens[places] = 0

        def restore(_: nn.Module, ids: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
            is_text = ids[0].shape == (1, len(tokens))
            return embedded.index_copy(1, batch.put(places), rows) if is_text else embedded

        with embedding.register_forward_hook(restore):
            return self._logits([sequence._replace(tokens=tokens)], batch)

    def _rows(self, sequence: Unpacked) -> Ids:
        """Return the positions of the decoder that predict a target."""
        return sequence.rows - (sequence.rows[0] if self._is_seq2seq else 0)

    def _scores(self, sequence: Unpacked, batch: DeviceBatch) -> Tensor:
        """Return [targets, scores], from the hidden states that the output layer would get."""
        seen: list[Tensor] = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0][0])
            return arguments[0][:, -1:].detach()  # the logits are of no use

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self.model(**self._inputs([sequence], batch), use_cache=False)
        assert self.head is not None
        return self.head(seen[0].index_select(0, batch.put(self._rows(sequence)))).float()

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
            vars(layer)["forward"] = partial(recomputed, layer.forward)


def _largest_rms(logits: Tensor) -> float:
    return float(logits.square().mean(1).sqrt().max())
