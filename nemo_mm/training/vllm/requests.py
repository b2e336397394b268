"""Write a prompt as a request to vLLM, and read the completions off its answer."""

import base64
import io
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.groups import stored_record
from nemo_mm.data.media.store import label
from nemo_mm.data.text.jinja.renderer import run_variables
from nemo_mm.data.text.tokenizer import Tokenizer
from nemo_mm.data.text.tools import read_schemas, wrapped
from nemo_mm.errors import DataError, JobError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.rollout import Completion, Prompt
from nemo_mm.rewards.arguments import chat_messages
from nemo_mm.utils.console import counted

_SHOWN_TOKENS = 8


def sampling_fields(
    prompt: Prompt, sampling: Sampling, stop_ids: Collection[int]
) -> dict[str, Any]:
    """Spell out every value, as vLLM fills the gaps from the model's `generation_config.json`."""
    seed = np.random.SeedSequence([sampling.seed, *prompt.key]).generate_state(1)[0]
    return {
        "n": prompt.count,
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": int(seed),
        "ignore_eos": True,  # only our own stop tokens count
        "stop_token_ids": sorted(stop_ids),
        "return_token_ids": True,
    }


def prompt_fields(prompt: Prompt, data: DataConfig) -> dict[str, Any]:
    """A text goes as our ids. vLLM takes images only within messages, and renders those itself."""
    sample = prompt.sample
    if not sample.media:
        return {"prompt": sample.tokens.tolist(), "logprobs": 0}
    if other := next((item for item in sample.media if item.kind != "image"), None):
        raise DataError(
            f"The {other.kind} {label(other.source)} cannot be sent to vLLM, which would not read "
            "it as training does. Remove model.grpo.use_vllm to train on video or sound."
        )
    conversation = stored_record(sample)["conversation"]
    urls = (_data_url(prompt.library.frames(item)[0]) for item in sample.media)
    parts = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    tools = wrapped(read_schemas(conversation.tools)) if conversation.tools else None
    return {
        "messages": chat_messages(conversation, parts),
        "chat_template_kwargs": run_variables(data) | conversation.template_kwargs,
        **({"tools": tools, "tool_choice": "none"} if tools else {}),
        "logprobs": True,
        "top_logprobs": 0,
    }


def check_prompt(prompt: Prompt, answer: Any, tokenizer: Tokenizer) -> None:
    """Refuse an answer to other tokens than ours. Under an image's features, ids do not count."""
    sample = prompt.sample
    theirs = np.array(answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"])
    ours, common = sample.tokens, min(len(theirs), len(sample.tokens))
    differs = ours[:common] != theirs[:common]
    for span in sample.placeholders:
        differs[span.start : span.start + span.length] = False
    if len(ours) == len(theirs) and not differs.any():
        return
    at = int(np.append(differs, True).argmax())
    shown = [
        tokenizer.pretrained.convert_ids_to_tokens(ids[at : at + _SHOWN_TOKENS].tolist())
        for ids in (theirs, ours)
    ]
    names = "".join(f" with {label(item.source)}" for item in sample.media[:1])
    raise JobError(
        f"The vLLM server makes {len(theirs)} tokens of a prompt{names}, and training {len(ours)}. "
        f"From token {at} on, it has {shown[0]}, and training {shown[1]}. Its chat template or its "
        "image sizes differ: serve the folder that `nemo-mm export` writes for this run."
    )


def read_completions(prompt: Prompt, answer: Any, stop_ids: Collection[int]) -> list[Completion]:
    choices = sorted(answer["choices"], key=lambda choice: choice["index"])
    if len(choices) != prompt.count:
        raise ValueError(f"{counted(len(choices), 'completion')} came, and not {prompt.count}")
    return [_completion(choice, stop_ids) for choice in choices]


def _completion(choice: Any, stop_ids: Collection[int]) -> Completion:
    if choice["finish_reason"] not in ("stop", "length"):
        raise JobError(f"The vLLM server gave up a completion ({choice['finish_reason']}).")
    ids, given = np.array(choice["token_ids"], np.int64), choice["logprobs"]
    values = given.get("token_logprobs") or [entry["logprob"] for entry in given["content"]]
    log_probs = np.array(values, np.float32)
    if not len(ids) or len(ids) != len(log_probs) or not np.isfinite(log_probs).all():
        raise ValueError("a completion lacks tokens, or finite log-probabilities for them")
    # The mean of minus a drawn token's log-probability is the entropy.
    return Completion(ids, log_probs, -log_probs, int(ids[-1]) in stop_ids)


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
