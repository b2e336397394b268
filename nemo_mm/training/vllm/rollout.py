"""The rollout that asks a vLLM server."""

import shutil
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from nemo_mm.checkpoint.export import write_weight_files
from nemo_mm.checkpoint.export_description import unexportable
from nemo_mm.config.rollout_schema import VllmConfig
from nemo_mm.engine.pipeline import finish_gathering
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import ConfigError, JobError, first_line
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.rollout import Completion, Prompt
from nemo_mm.models.build import LocalModel
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.vllm import requests
from nemo_mm.training.vllm.live_weights import LiveWeights, Named
from nemo_mm.training.vllm.server import VllmServer
from nemo_mm.utils.files import fingerprint

_MOST_REQUESTS = 64
_LOWEST_BIAS = -100
_SHARE_OF_TIMEOUT = 0.8  # a request gives up before the watchdog, which could not name the server


def _check_servable(setup: TrainSetup, settings: VllmConfig) -> None:
    if lacking := unexportable(setup.spec):
        raise ConfigError(
            "model.grpo.use_vllm needs a model that exports as a class of transformers, which has "
            f"none for {lacking}. Remove the key, to sample in the training processes."
        )
    if not settings.vllm_server_base_url:
        raise ConfigError(
            "model.grpo.use_vllm needs the address of a running `vllm serve`. Set "
            "model.grpo.vllm_server_base_url=http://HOST:PORT."
        )
    if kinds := sorted({"video", "audio"} & set(setup.data.corpus.counts("contents"))):
        raise ConfigError(
            f"The data holds {' and '.join(kinds)}, but model.grpo.use_vllm serves only text and "
            "images. Remove the key, to sample in the training processes."
        )


class VllmRollout:
    """One rank of each replica sends its prompts, and rank 0 hands the weights over as files."""

    def __init__(
        self,
        setup: TrainSetup,
        settings: VllmConfig,
        runtime: Runtime,
        model: LocalModel,
        chunks: Sequence[Any],
    ) -> None:
        """`chunks` are the model's, wrapped for training. All ranks call this."""
        _check_servable(setup, settings)
        self._processor, self._runtime, self._chunks = setup.processor, runtime, chunks
        self._stop_ids, self._has_sent = setup.processor.stop_ids(), False
        # Training leaves out of the softmax the vocab rows for which the tokenizer has no token.
        spare_rows = range(len(setup.processor.tokenizer), setup.vocabulary.size)
        self._bias = dict.fromkeys(spare_rows, _LOWEST_BIAS)
        seconds = _SHARE_OF_TIMEOUT * setup.config.trainer.timeout_seconds
        self._server = VllmServer(settings.vllm_server_base_url or "", seconds)
        self._asks = runtime.tp_rank == runtime.cp_rank == runtime.pp_rank == 0
        with runtime.raise_on_all_ranks():
            self._name = self._server.connect(settings.vllm_server_timeout) if self._asks else ""
        self._weights = LiveWeights(setup, runtime, model)
        run = setup.config.exp_manager.run_folder.resolve()
        parent = Path(settings.vllm_weights_dir or run).expanduser().resolve()
        self._folder = parent / f"vllm_weights_{fingerprint(run)[:8]}"

    def load_weights(self) -> None:
        """Send all weights at first, as the server may hold any, and later those that train."""
        finish_gathering(self._chunks)
        weights = self._weights.gathered(only_trained=self._has_sent)
        with self._runtime.raise_on_all_ranks():
            try:
                if self._runtime.is_rank_zero:
                    self._write(weights)
            finally:
                deque(weights, maxlen=0)  # the other ranks send theirs, whatever befalls rank 0
            if self._runtime.is_rank_zero:
                self._server.load_weights(self._folder)
        self._has_sent = True

    def complete(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        runtime, groups = self._runtime, []
        with runtime.raise_on_all_ranks(), ThreadPoolExecutor(_MOST_REQUESTS) as threads:
            if self._asks:  # the media stores are not made for threads
                data = self._processor.settings.data
                fields = (requests.prompt_fields(prompt, data) for prompt in prompts)
                groups = list(threads.map(partial(self._ask, sampling), prompts, fields))
        gathered = runtime.gather((runtime.dp_rank, groups))
        return [group for replica, some in gathered if replica == runtime.dp_rank for group in some]

    def close(self) -> None:
        if self._runtime.is_rank_zero:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, weights: Named) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            self._folder.mkdir(parents=True)
            write_weight_files(self._folder, self._weights.as_exported(weights))
        except (OSError, SafetensorError) as error:
            raise JobError(
                f"Cannot write the weights for vLLM to {self._folder}: {first_line(error)}. Set "
                "model.grpo.vllm_weights_dir to another folder."
            ) from error

    def _ask(self, sampling: Sampling, prompt: Prompt, fields: dict[str, Any]) -> list[Completion]:
        options = requests.sampling_fields(prompt, sampling, self._stop_ids)
        answer = self._server.complete(
            {"model": self._name, "logit_bias": self._bias, **fields, **options}
        )
        try:
            requests.check_prompt(prompt, answer, self._processor.tokenizer)
            return requests.read_completions(prompt, answer, self._stop_ids)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._server.unreadable(error) from error
