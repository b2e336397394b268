"""Sample completions on the ranks that hold the model, under any layout."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.processor import Processor
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.key_value_cache import MOST_TOKENS_AHEAD
from nemo_mm.engine.mesh import MeshPosition
from nemo_mm.engine.pipeline import finish_gathering, run_forward
from nemo_mm.engine.replica import from_context_ranks, from_last_stage, on_any_replica
from nemo_mm.inference.generation import Continuation, Endings, Sampling
from nemo_mm.inference.rollout import Completion, Prompt
from nemo_mm.inference.sampler import Sampler
from nemo_mm.inference.wave import Group, Pass, Waves, in_runs, pack
from nemo_mm.models.plain.stage import PlainStage


class LocalRollout:
    """Context-parallel ranks divide the prompts, and so do as many micro-batches as stages."""

    def __init__(
        self,
        chunks: Sequence[Any],
        runtime: MeshPosition,
        processor: Processor,
        settings: ModelConfig,
    ) -> None:
        self._chunks, self._runtime = chunks, runtime
        self._processor, self._settings = processor, settings
        self._device, self._dims = runtime.machine.device, runtime.dims
        # Training wraps the chunks.
        self._first, self._last = (getattr(one, "module", one) for one in (chunks[0], chunks[-1]))

    def load_weights(self) -> None:
        """Do nothing, as the policy itself samples."""

    def close(self) -> None:
        """Do nothing, as no cache outlives a call."""

    @torch.no_grad()
    def complete(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        on_token: Callable[[list[int]], None] | None = None,
    ) -> list[list[Completion]]:
        """Return each prompt's completions. `on_token` is shown a completion whenever it grows."""
        finish_gathering(self._chunks)
        endings, groups = Endings(self._processor, sampling), []
        for prompt in prompts:
            name = (sampling.seed, *prompt.key)
            names = ((*map(int, name), number) for number in range(prompt.count))
            groups.append(Group(prompt, [Continuation(one, endings, on_token) for one in names]))
        share = groups[self._runtime.cp_rank :: self._dims.cp]
        if isinstance(self._first, PlainStage):
            for group in share:
                self._continue_plainly(group, sampling)
        else:
            self._run_tower(groups)
            self._run_waves([group for group in share if group.completions], sampling)
        shares = from_context_ranks([list(map(_completion, one.completions)) for one in share])
        return [shares[at % len(shares)][at // len(shares)] for at in range(len(groups))]

    def _continue_plainly(self, group: Group, sampling: Sampling) -> None:
        def choose(logits: Tensor) -> list[int | None]:
            rows = [at for at, one in enumerate(group.completions) if not one.has_ended]
            running = [group.completions[at] for at in rows]
            sampler = Sampler(sampling, min(len(self._processor.tokenizer), logits.shape[1]))
            _extend(running, sampler.draw(logits[rows], running))
            return [None if one.has_ended else one.ids[-1] for one in group.completions]

        if count := len(group.completions):
            self._first.continue_prompt(pack([group])[0], choose, sampling.max_new_tokens, count)

    def _run_tower(self, groups: Sequence[Group]) -> None:
        """Encode all prompts' frames, which the tensor and context ranks share out among them."""
        if (encoder := self._first.media) is None or encoder.vision is None:
            return
        self._chunks[0].eval()
        for group in groups:
            known = group.prompt.tower_output or {}
            group.tower_output = {at: output.to(self._device) for at, output in known.items()}
        fresh = [one for one in groups if one.prompt.sample.media and not one.tower_output]
        for run in in_runs(fresh, self._fits_one_pass):
            host, places = pack(run)
            encoded = encoder.tower_output(DeviceBatch(host, self._device))
            for group, own in zip(run, places, strict=True):
                group.tower_output = {at: encoded[to] for at, to in enumerate(own) if to in encoded}
                if group.prompt.tower_output is not None and not encoder.tower_trains:
                    group.prompt.tower_output.update(group.tower_output)

    def _run_waves(self, groups: list[Group], sampling: Sampling) -> None:
        waves = Waves(
            device=self._device,
            alignment=self._dims.token_multiple(self._settings.fp8),
            most_tokens=sampling.max_new_tokens,
            fits_one_pass=self._fits_one_pass,
        )
        groups = sorted(groups, key=lambda group: -group.length)  # a wave pads to its longest
        lanes: list[Iterator[Pass]] = []
        for lane in range(self._dims.pp):
            runs = in_runs(groups[lane :: self._dims.pp], lambda run: self._fits(run, sampling))
            lanes.append(chain.from_iterable(map(waves.passes, runs)))
        while True:
            passes = [next(lane, None) for lane in lanes]
            if not self._goes_on(any(passes)):
                return
            self._run([one or waves.idle() for one in passes], sampling)

    def _goes_on(self, has_work: bool) -> bool:
        """Replicas that exchange tokens with experts, or FP8's scales, must all make each pass."""
        if self._dims.replicas > 1 and (self._dims.ep > 1 or self._settings.fp8):
            return on_any_replica(has_work, self._device)
        return has_work

    def _run(self, passes: list[Pass], sampling: Sampling) -> None:
        batches = [one.batch for one in passes]
        outputs = run_forward(self._chunks, batches, lambda out, _: out.computed["own_logits"])
        if not (completions := [one for each in passes for one in each.completions]):
            return
        if self._last.post_process:
            shard = self._last.output_layer.shard
            size = min(len(self._processor.tokenizer), shard.size)
            sampler = Sampler(sampling, size, shard.first, shard.group)
            drawn = []
            for (batch, running, repeats), logits in zip(passes, outputs, strict=True):
                if running:
                    rows = logits if repeats is None else logits[batch.put(repeats)]
                    drawn.append(sampler.draw(rows, running))
            draws = torch.cat(drawn)
        else:
            draws = torch.empty(len(completions), 3, dtype=torch.float64, device=self._device)
        _extend(completions, from_last_stage(draws))

    def _fits_one_pass(self, groups: Sequence[Group]) -> bool:
        settings = self._settings
        tokens = settings.micro_batch_tokens or settings.encoder_seq_length
        return (
            sum(group.length for group in groups) <= tokens
            and sum(group.prompt.sample.frames for group in groups) <= settings.micro_batch_frames
        )

    def _fits(self, groups: Sequence[Group], sampling: Sampling) -> bool:
        """Return whether a wave's cache fits. A stage has a share of the layers, but all lanes."""
        decoder, machine = self._processor.spec.decoder, self._runtime.machine
        count = sum(len(group.completions) for group in groups)
        room = min(sampling.max_new_tokens, MOST_TOKENS_AHEAD)
        tokens = len(groups) * groups[0].length + count * room
        token_bytes = 2 * decoder.num_query_groups * decoder.kv_channels
        token_bytes *= machine.dtype.itemsize if machine.on_gpu else 4
        total = 12 * count * len(self._processor.tokenizer)  # the sampler's copies of the logits
        for layer in range(decoder.num_layers):
            if net := decoder.delta_net_of(layer):
                total += 4 * count * net.value_heads * net.key_width * net.value_width
            else:
                total += tokens * token_bytes
        return total / self._dims.tp <= self._settings.generation_cache_gib * 2**30


def _extend(completions: Sequence[Continuation], draws: Tensor) -> None:
    for completion, (token, log_prob, entropy) in zip(completions, draws.tolist(), strict=True):
        completion.extend(int(token), log_prob, entropy)


def _completion(one: Continuation) -> Completion:
    log_probs, entropies = np.array([one.log_probs, one.entropies], np.float32)
    return Completion(np.array(one.ids, np.int64), log_probs, entropies, one.is_finished)
