"""One pipeline chunk of the model. With one stage, that is the whole model."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.engine import workarounds
from nemo_mm.engine.attention import AttentionSettings, Segments
from nemo_mm.engine.context_parallel import for_all_targets
from nemo_mm.engine.decoding import Decoding
from nemo_mm.engine.deepstack import add_deepstack, for_recomputed_layers
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.layers import add_post_norms, block_spec
from nemo_mm.engine.lora import add_adapters
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.moe_aux_loss import MoEAuxLoss
from nemo_mm.engine.quantized_weight import deferred_matrices
from nemo_mm.engine.tower_attention import choose_tower_kernels
from nemo_mm.models.embedding import Embedding
from nemo_mm.models.lm_head import OutputLayer
from nemo_mm.models.media_encoder import MediaEncoder
from nemo_mm.models.rotary import Rotary


class VlmStage(MegatronModule):
    """A stage holds one chunk's layers, and the embedding, encoders or head if it is at an end.

    Megatron's schedules read `model_type`, the two `*_process` flags and the shared weight.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        spec: ModelSpec,
        vocabulary: Vocabulary,
        settings: ModelConfig,
        config: Any,
        machine: Machine,
        chunk: int | None,
    ) -> None:
        super().__init__(config)
        decoder, device = spec.decoder, machine.device
        self.vp_stage = chunk
        self.pre_process: bool = parallel_state.is_pipeline_first_stage(False, chunk)
        self.post_process: bool = parallel_state.is_pipeline_last_stage(False, chunk)
        self.share_embeddings_and_output_weights = (
            decoder.share_embeddings_and_output_weights and not spec.scores
        )
        self.rotary = Rotary(decoder, device)
        self.sliding_rotary = Rotary.of_sliding_layers(decoder, device)
        self.attention = AttentionSettings(
            kernel=machine.attention,
            scale=(decoder.query_pre_attn_scalar or decoder.kv_channels) ** -0.5,
            window=decoder.sliding_window,
            two_way_images=decoder.two_way_images,
        )
        # transformers rounds this factor to the weights' type, which in bf16 changes it by 0.2%.
        scale = torch.tensor(decoder.hidden_size**0.5).to(machine.dtype).item()
        self._embedding_scale = scale if decoder.scales_embedding else None
        # Parameters are registered in the order of their use, which Megatron's buckets follow.
        self.embedding = Embedding(vocabulary, config) if self.pre_process else None
        has_media = self.pre_process and (spec.tower or spec.audio)
        recompute = config.recompute_granularity == "full"
        dropout = settings.peft.lora_tuning.adapter_dropout
        self.media = MediaEncoder(spec, device, recompute, dropout) if has_media else None
        first = get_transformer_layer_offset(config, chunk)
        layers = range(first, first + get_num_layers_to_build(config, chunk))
        with deferred_matrices(bool(spec.quantization_bit)):
            self.decoder = TransformerBlock(
                config,
                block_spec(spec, layers, self.attention, config, machine),
                pre_process=self.pre_process,
                post_process=self.post_process,
                vp_stage=chunk,
            )
        if decoder.post_norms:
            add_post_norms(self.decoder, machine)
        if self.pre_process:
            assert len(layers) >= decoder.deepstack_layers  # `ParallelDims` has seen to that
            add_deepstack(self.decoder, decoder.deepstack_layers)
        if spec.lora:
            add_adapters(self.decoder, spec, dropout)
        if decoder.num_moe_experts:
            for layer in self.decoder.layers:
                MoEAuxLoss(layer, settings.moe_aux_loss_coeff)
        is_simple = not (decoder.num_moe_experts or machine.transformer_engine)
        self._decoding = Decoding(self.decoder, decoder) if is_simple else None
        self.output_layer, self.head = None, None
        if self.post_process and spec.scores:
            self.head = nn.Linear(decoder.hidden_size, spec.scores, bias=False)
        elif self.post_process:
            tied_to = self.embedding if self.share_embeddings_and_output_weights else None
            self.output_layer = OutputLayer(vocabulary, config, device, tied_to)
        self.to(machine.dtype)
        # Deferred matrices get their memory from `build_model`, which knows their names.
        self._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
        choose_tower_kernels(self, machine)

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(tensors[0])

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        """Return the trained tensor of which the first and the last stage each hold a copy."""
        end = self.embedding or self.output_layer
        if end is None:
            return None
        return end.weight if end.weight.requires_grad else end.row_changes

    def forward(self, batch: DeviceBatch) -> Tensor | HeadOutput:
        """Return hidden states [tokens, 1, hidden size], or on the last stage the head's output."""
        own = batch.own_tokens()
        segments, embedded = Segments.of(own, self.rotary.of_batch(own)), None
        if self.sliding_rotary is not None:
            segments.sliding_rotation = self.sliding_rotary.of_batch(own)
        if self.pre_process:
            embedded, segments.deepstack = self._embed(batch)
        if self._decoding and batch.cache is not None and batch.cache.entering is None:
            hidden = self._decoding(embedded, segments)
        else:
            hidden = self.decoder(embedded, None, packed_seq_params=segments)
        return self._score(hidden, batch) if self.post_process else hidden

    def _score(self, hidden: Tensor, batch: DeviceBatch) -> HeadOutput:
        """Run the head. Each context rank scores the targets that it holds, and gets them all."""
        token_indices, targets = batch.host.target_indices, batch.host.targets
        if batch.part:
            own = np.flatnonzero(batch.part.own_index[token_indices] >= 0)
            token_indices, targets = batch.part.own_index[token_indices[own]], targets[own]
        chosen = self._at_targets(hidden, batch.put(token_indices), is_split=self.head is None)
        if "hidden" in batch.outputs:
            return HeadOutput.of(batch, hidden=chosen)
        if self.head is not None:
            fields = {"scores": self.head(chosen).float()}
        else:
            assert self.output_layer is not None
            fields = self.output_layer(chosen, batch.put(targets), batch)
        if batch.part:
            places, count = batch.put(own), len(batch.host.targets)
            fields = {name: for_all_targets(fields[name], places, count) for name in fields}
        return HeadOutput.of(batch, **fields)

    def _embed(self, batch: DeviceBatch) -> tuple[Tensor, list[Tensor]]:
        """Return the first layer's input, and what DeepStack adds after the first layers."""
        assert self.embedding is not None
        host, config = batch.own_tokens().host, self.config
        hidden, addends = self.embedding(batch.put(host.tokens)), []
        if self._embedding_scale:
            hidden = hidden * self._embedding_scale
        # This comes before the scatter, so that every rank gets whole gradients.
        if self.media is not None and (batch.cache is None or host.media):
            features = self.media(batch).index_select(0, batch.put(host.feature_indices))
            places = batch.put(host.media_indices)
            main, *deeper = features.split(config.hidden_size, 1)
            hidden = hidden.index_copy(0, places, main)
            # Without media, `main` alone gives all of the encoder its gradient of zero.
            for part in deeper if len(places) else ():
                addends.append(torch.zeros_like(hidden).index_copy_(0, places, part)[:, None])
        hidden = F.dropout(hidden, config.hidden_dropout, self.training)[:, None]  # sequence first
        if config.sequence_parallel:
            hidden, *addends = map(
                tensor_parallel.scatter_to_sequence_parallel_region, (hidden, *addends)
            )
        if config.recompute_granularity == "full" and torch.is_grad_enabled():
            hidden = workarounds.keep_recomputed_layers_in_the_graph(hidden)
            if addends and addends[0].requires_grad:
                return for_recomputed_layers(hidden, addends)
        return hidden, addends

    def _at_targets(self, hidden: Tensor, token_indices: Tensor, is_split: bool) -> Tensor:
        """Select the targets' hidden states [targets, width].

        With `is_split`, the head is split over the tensor ranks, so their gradients are summed.
        """
        if self.config.sequence_parallel:
            whole = tensor_parallel.gather_from_sequence_parallel_region(hidden, is_split)
            return whole[:, 0].index_select(0, token_indices)
        chosen = hidden[:, 0].index_select(0, token_indices)
        return tensor_parallel.copy_to_tensor_model_parallel_region(chosen) if is_split else chosen
