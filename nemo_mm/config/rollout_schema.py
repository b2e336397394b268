"""The settings of objectives that train on the model's own completions, and of their rewards."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from nemo_mm.config.typed import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Rule

Share = Annotated[float, Rule("a number above 0, up to 1", lambda value: 0 < value <= 1)]
_URL = re.compile(r"https?://[^\s/]+(/\S*)?")
ServerUrl = Annotated[
    str, Rule("an address such as http://HOST:PORT", lambda url: bool(_URL.fullmatch(url)))
]


@dataclass(kw_only=True)
class SamplingConfig:
    max_completion_length: PositiveInt = 512
    """The maximum number of tokens in a completion."""
    temperature: PositiveFloat = 1.0
    """The temperature at which completions are sampled."""
    top_k: NonNegativeInt = 0
    """Sample only among this many most likely tokens. 0 allows all."""
    top_p: Share = 1.0
    """Sample only among the most likely tokens that together have this probability."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, tokens that a completion already holds become less likely."""


@dataclass(kw_only=True)
class RewardFunctionsConfig:
    reward_funcs: list[str] = field(default_factory=list)
    """The rewards. Each is a built-in or registered name, `module:function`, `file.py:function`,
    or a reward model's run or export."""
    reward_weights: list[float] | None = None
    """The weight of each reward function. Null gives each the weight 1."""
    reward_timeout_seconds: PositiveFloat | None = None
    """How long a reward function may take for one prompt's completions. Null is half of
    `trainer.timeout_seconds`."""
    soft_punish_cache: PositiveInt | None = None
    """For the reward `length`: the number of tokens before `max_completion_length` over which it
    falls from 0 to -1. Null is a fifth of that length."""
    repetition_ngram_size: PositiveInt = 3
    """The number of tokens in the n-grams that the reward `repetition` counts."""


@dataclass(kw_only=True)
class VllmConfig:
    use_vllm: bool = False
    """Sample on a vLLM server, and not in the training processes."""
    vllm_server_base_url: ServerUrl | None = None
    """The address of `vllm serve`, such as `http://node7:8000`."""
    vllm_server_timeout: NonNegativeFloat = 30.0
    """How many seconds a run waits at its start for the server."""
    vllm_weights_dir: str | None = None
    """The folder through which the server gets the new weights. The server must see it under the
    same path. Null is the run's folder."""
    vllm_importance_sampling_correction: bool = True
    """Weight the loss by the importance ratio: a completion's probability in training, divided by
    that on the server."""
    vllm_importance_sampling_mode: Literal[
        "sequence_mask", "sequence_truncate", "token_mask", "token_truncate"
    ] = "sequence_mask"
    """Whether the importance ratio is taken for each completion (`sequence`) or each token, and
    whether a ratio out of bounds becomes 0 (`mask`) or the bound (`truncate`)."""
    vllm_importance_sampling_clip_max: PositiveFloat | None = 3.0
    """The upper bound of the importance ratio."""
    vllm_importance_sampling_clip_min: NonNegativeFloat | None = None
    """The lower bound of the importance ratio."""
