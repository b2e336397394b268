"""Sample a step's completions, have them scored, and choose those that the step trains on."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.batches.prompts import PromptLoader
from nemo_mm.data.groups import Group, prompt_of, stored_record
from nemo_mm.engine.runtime import Runtime
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.local_rollout import LocalRollout
from nemo_mm.inference.rollout import Completion, Prompt, Rollout
from nemo_mm.models.build import LocalModel
from nemo_mm.training.completions_page import CompletionsPage
from nemo_mm.training.dataloader import StepLoader
from nemo_mm.training.reward_model import RewardModel
from nemo_mm.training.reward_scoring import Rewards
from nemo_mm.training.rollout_stats import RolloutStats
from nemo_mm.training.sampled_step import Sampled, SampledStep, StepPacker
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.status import writing_to
from nemo_mm.training.vllm.rollout import VllmRollout

log = logging.getLogger(__name__)

_VALIDATION = 0  # it takes the place of the step in the noise, so that all validations are alike
_SHOWN_PROMPTS = 2
_IDLE_STEPS = 10  # after this many steps in a row without a gradient, the user is told


class Rollouts:
    """All ranks call its methods together. Each replica samples and trains on whole groups."""

    def __init__(
        self,
        setup: TrainSetup,
        runtime: Runtime,
        policy: LocalModel,
        chunks: Sequence[Any],
        loader: StepLoader,
    ) -> None:
        assert isinstance(loader.batch_loader, PromptLoader)
        assert setup.objective.rollout is not None
        self._setup, self._runtime, self._options = setup, runtime, setup.objective.rollout
        model, settings, judge = setup.config.model, self._options.sampling, self._options.judge
        self._sampling = Sampling(
            max_new_tokens=settings.max_completion_length,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            repetition_penalty=settings.repetition_penalty,
            seed=model.seed,
        )
        self._packer = StepPacker(setup, runtime, loader.batch_loader)
        self._loader, run = loader, setup.config.exp_manager.run_folder
        self._stop_ids = setup.processor.stop_ids()
        self._weights_are_new, self._idle_steps = True, 0
        self._page = None
        with ExitStack() as stack:
            self._rollout: Rollout = (
                VllmRollout(setup, server, runtime, policy, chunks)
                if (server := self._options.server)
                else LocalRollout(chunks, runtime, setup.processor, model)
            )
            stack.callback(self._rollout.close)
            self._rewards = None
            if judge:
                load_model = partial(RewardModel, setup, runtime)
                self._rewards = Rewards(setup, judge.options, runtime, load_model)
                stack.callback(self._rewards.close)
                with runtime.raise_on_all_ranks(), writing_to(run):
                    if runtime.is_rank_zero:
                        self._page = CompletionsPage(
                            run, loader.state.step + 1, self._rewards.names
                        )
            self.close = stack.pop_all().close

    def for_training(
        self, batch: StepBatch, step: int, upcoming: Iterator[StepBatch]
    ) -> SampledStep:
        """Make a step's micro-batches. Dynamic sampling draws more prompts from `upcoming`."""
        began, own = time.perf_counter(), self._prompts(batch, step, first=0)
        coin = np.random.PCG64([self._setup.config.model.seed, step]).random_raw() / 2**64
        if coin >= self._options.share:
            self._weights_are_new = True
            return self._packer.pack(batch, list(own.values()))
        stats = first_round = self._sample(own)
        size = len(batch.items)
        for _ in range(self._options.resamples):
            if np.count_nonzero(self._is_informative(stats)) >= size:
                break
            more = self._loader.sync_failed_samples(next(upcoming))
            own |= (drawn := self._prompts(more, step, first=len(batch.items)))
            stats = RolloutStats.joined([stats, self._sample(drawn)])
            items, tokens = np.append(batch.items, more.items), batch.tokens + more.tokens
            batch = replace(more, items=items, tokens=tokens)
        tokens = batch.tokens + int(stats.lengths.sum())
        if self._options.resamples:  # prompts that say nothing fill up what is missing
            chosen = np.argsort(~self._is_informative(stats), kind="stable")[:size]
            stats = stats.only(np.sort(chosen))
        prompts = self._judged(own, stats)
        self._weights_are_new = True
        self._report(step, own, stats)
        # The dropped prompts count too, or the reward would not show what the policy can do.
        metrics = self.metrics([first_round]) | (self._rewards.metrics if self._rewards else {})
        metrics |= {"rollout_seconds": time.perf_counter() - began}
        return replace(self._packer.pack(batch, prompts), tokens=tokens, metrics=metrics)

    def for_validation(
        self, batches: Iterator[StepBatch], sampled: list[RolloutStats]
    ) -> Iterator[SampledStep]:
        """Make each batch's micro-batches, and add the stats of its completions to `sampled`."""
        first = 0
        for batch in batches:
            own = self._prompts(batch, _VALIDATION, first)
            first += len(batch.items)
            if self._options.share < 1:  # the data has answers, which every validation shares
                yield self._packer.pack(batch, list(own.values()))
            else:
                sampled.append(self._sample(own))
                yield self._packer.pack(batch, self._judged(own, sampled[-1]))

    def metrics(self, parts: Sequence[RolloutStats]) -> dict[str, float]:
        if not parts or not len((stats := RolloutStats.joined(parts)).places):
            return {}
        if not (self._options.judge and self._rewards):
            return stats.metrics()
        names = self._rewards.names
        return self._options.judge.reward_metrics(stats.rewards, names) | stats.metrics()

    def _prompts(self, batch: StepBatch, step: int, first: int) -> dict[int, Sampled]:
        """Return this replica's prompts by their places, on which their noise depends."""
        prompts = {}
        for at, pixels in batch.prompts.items():
            part, local = self._setup.data.corpus.locate(item := int(batch.items[at]))
            sample = prompt_of(whole := part.samples(local)[0])
            prompt = Prompt(
                sample=sample,
                pixels=pixels[: len(sample.media)],
                library=part.library,
                key=(step, first + at),
                count=self._options.completions,
                tower_output={},
            )
            prompts[first + at] = Sampled(item, prompt, whole, pixels)
        return prompts

    def _sample(self, own: dict[int, Sampled]) -> RolloutStats:
        """Sample and score this replica's prompts, and return the stats of all replicas."""
        if self._weights_are_new:
            self._rollout.load_weights()
            self._weights_are_new = False
        groups = self._rollout.complete([one.prompt for one in own.values()], self._sampling)
        for sampled, completions in zip(own.values(), groups, strict=True):
            sampled.completions = completions
        flat = [completion for completions in groups for completion in completions]
        rewards = np.empty((len(flat), 0))
        if self._rewards:
            scored = list(map(self._group, own.values()))
            rewards = self._rewards.score(scored, self._loader.state.step + 1)
        stats = RolloutStats.of(list(own), flat, self._options.completions, rewards)
        speaks = self._runtime.reports_metrics and not self._runtime.pp_rank
        of_ranks = self._runtime.gather(stats if speaks else None)
        return RolloutStats.joined([one for one in of_ranks if one is not None])

    def _group(self, sampled: Sampled) -> Group:
        return Group(
            place=str(self._setup.data.corpus.problem(sampled.item, "")).removesuffix(": "),
            library=sampled.prompt.library,
            completion_ids=[completion.ids for completion in sampled.completions],
            completions=list(map(self._text, sampled.completions)),
            notes=sampled.notes,
            **stored_record(sampled.whole),
        )

    def _text(self, completion: Completion) -> str:
        ids = completion.ids.tolist()
        return self._setup.processor.tokenizer.decode(
            ids[:-1] if ids[-1] in self._stop_ids else ids
        )

    def _is_informative(self, stats: RolloutStats) -> Any:
        """Tell for each prompt whether its completions differ in their advantages."""
        assert self._options.judge is not None
        return np.ptp(self._options.judge.advantages(stats.rewards), axis=1) > 0

    def _judged(self, own: dict[int, Sampled], stats: RolloutStats) -> list[Sampled]:
        """Return this replica's prompts among those of `stats`, each with its advantages."""
        places = stats.places.tolist()
        if self._options.judge and places:
            for place, values in zip(
                places, self._options.judge.advantages(stats.rewards), strict=True
            ):
                if place in own:
                    own[place].advantages = values
        return [own[place] for place in places if place in own]

    def _report(self, step: int, own: dict[int, Sampled], stats: RolloutStats) -> None:
        if not self._options.judge or not len(stats.places):
            return
        is_masked = self._options.masks_truncated and not stats.is_finished.any()
        is_idle = is_masked or not self._is_informative(stats).any()
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps == _IDLE_STEPS:
            log.warning(
                "For %d steps there has been nothing to learn from, as %s. Look at "
                "completions.html in the run's folder.",
                _IDLE_STEPS,
                "all completions reach max_completion_length and are masked"
                if is_masked
                else "all completions of a prompt get the same reward",
            )
        if not self._setup.schedule.logs_after(step):
            return
        with (
            self._runtime.raise_on_all_ranks(),
            writing_to(self._setup.config.exp_manager.run_folder),
        ):
            rows = [at for at, place in enumerate(stats.places) if place in own][:_SHOWN_PROMPTS]
            if self._page and rows:
                shown = [own[place] for place in stats.places[rows]]
                advantages = np.concatenate([np.asarray(one.advantages) for one in shown])
                rewards = np.concatenate(stats.rewards[rows])
                self._page.add(step, list(map(self._group, shown)), rewards, advantages)
