"""Define chat templates, as data for the one renderer."""

from dataclasses import dataclass, replace
from typing import Any

from nemo_mm.errors import ConfigError
from nemo_mm.utils.registry import Registry

CONTENT = "{content}"
BOS, EOS = "<extra_id_6>", "<extra_id_7>"  # NeVA's stand-ins for the tokenizer's own


@dataclass(frozen=True, kw_only=True)
class Template:
    """Describes a chat format. Each pattern holds `{content}` once; other braces are plain text."""

    name: str
    start: str = ""
    """The text that opens a conversation without a system text."""
    system: str | None = None
    """The pattern that opens a conversation with a system text. None ignores the system text."""
    default_system: str = ""
    user: str = CONTENT
    """The pattern for a question, with all that comes before the answer."""
    first_user: str | None = None
    observation: str | None = None
    """A tool's result in the template's own tool format. None writes it as a question."""
    label: str | None = None
    """The untrained line of SteerLM attributes before an answer."""
    default_label: str = ""
    answer: str = CONTENT
    """The pattern for an answer, which is trained together with its end marker."""
    separator: str = ""
    """The text between an answer and the next question."""
    trains_separator: bool = False
    end: str = ""
    """Untrained text after the last answer."""
    special_tokens: tuple[str, ...] = ()
    """The tokens that are added to a tokenizer that lacks them."""
    strips_questions: bool = False
    strips_answers: bool = False
    tool_format: str = "default"
    reasoning: bool = False
    """Whether `enable_thinking` applies."""
    efficient_eos: bool = False
    """Answers have no end marker: the next turn's first token is labelled EOS, and one ends all."""
    layout: str = "chat"
    """`caption` is one round whose question shrinks to its media; `document` is one plain text."""
    zero_patch_id: bool = False
    """Whether the positions of patches hold id 0, as NeVA stores them."""

    image: str | None = None
    """For a template that takes a message in parts: how it writes `<image>`. Line ends beside
    a placeholder then only part it from the text."""
    media_first: bool = False
    """Whether a template that takes parts writes a message's media before all of its text."""
    joins_media: bool = False
    """Whether a template that takes parts drops the space before a message's opening media item."""

    @classmethod
    def from_record(cls, values: dict[str, Any]) -> "Template":
        kind = JinjaTemplate if "source" in values else cls
        return replace(kind(**values), special_tokens=tuple(values["special_tokens"]))

    def __post_init__(self) -> None:
        for name in ("system", "user", "first_user", "observation", "label", "answer"):
            pattern = getattr(self, name)
            if pattern is not None and pattern.count(CONTENT) != 1:
                raise ConfigError(f"In the template {self.name}, {name} must hold {CONTENT} once.")


@dataclass(frozen=True, kw_only=True)
class JinjaTemplate(Template):
    """Stands for a Jinja chat template. Its source writes the text, so the patterns are unused."""

    source: str


_CURIOUS = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions."
)
_HELPFUL = (
    "You are a helpful language and vision assistant. You are able to understand the visual "
    "content that the user provides, and assist the user with a variety of tasks using natural "
    "language."
)
_NVGPT = Template(
    name="nvgpt",
    start="<extra_id_0>System\n<extra_id_1>",
    system="<extra_id_0>System\n{content}<extra_id_1>",
    default_system=_CURIOUS + "\n\n",
    user="User\n{content}\n<extra_id_1>Assistant\n",
    label="<extra_id_2>{content}\n",
    default_label=(
        "quality:4,toxicity:0,humor:0,creativity:0,helpfulness:4,correctness:4,coherence:4,"
        "complexity:4,verbosity:4"
    ),
    answer="{content}\n<extra_id_1>",
    special_tokens=("<extra_id_0>", "<extra_id_1>", "<extra_id_2>"),
)
_V1 = Template(
    name="v1",
    system=CONTENT,
    default_system=_CURIOUS,
    user=" USER: {content} ASSISTANT:",
    answer=" {content}" + EOS,
    zero_patch_id=True,
)
_LLAMA_2 = Template(  # the first round has no BOS, as the published checkpoints expect
    name="llama_2",
    start=" [INST] ",
    system=" [INST] <<SYS>>\n{content}\n<</SYS>>\n\n",
    default_system=_HELPFUL,
    first_user="{content} [/INST]",
    user=BOS + " [INST] {content} [/INST]",
    answer=" {content} " + EOS,
    zero_patch_id=True,
)
_MISTRAL = Template(
    name="mistral",
    start=BOS + " [INST] ",
    system=BOS + " [INST] {content}\n",
    first_user="{content} [/INST]",
    user=" [INST] {content} [/INST]",
    observation='[TOOL_RESULTS] {"content": {content}}[/TOOL_RESULTS]',
    answer=CONTENT + EOS,
    tool_format="mistral",
    zero_patch_id=True,
)
_LLAMA_3_TURN = "<|start_header_id|>ROLE<|end_header_id|>\n\n{content}<|eot_id|>"
_LLAMA_3_REPLY = "<|start_header_id|>assistant<|end_header_id|>\n\n"
_LLAMA_3 = Template(
    name="llama_3",
    start="<|begin_of_text|>",
    system="<|begin_of_text|>" + _LLAMA_3_TURN.replace("ROLE", "system"),
    default_system=_HELPFUL,
    user=_LLAMA_3_TURN.replace("ROLE", "user") + _LLAMA_3_REPLY,
    observation=_LLAMA_3_TURN.replace("ROLE", "ipython") + _LLAMA_3_REPLY,
    answer="{content}<|eot_id|>",
    special_tokens=("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
)
_CHATML = Template(
    name="chatml",
    system="<|im_start|>system\n{content}<|im_end|>\n",
    user="<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n",
    observation="<|im_start|>tool\n{content}<|im_end|>\n<|im_start|>assistant\n",
    answer="{content}<|im_end|>",
    separator="\n",
    end="\n",
    special_tokens=("<|im_start|>", "<|im_end|>"),
)
_YI = replace(
    _CHATML,
    name="yi_34b",
    system="<|im_start|>system\n{content}<|im_end|>",
    trains_separator=True,
    end="",
    strips_questions=True,
)

_BUILT_IN = {
    template.name: template
    for template in (
        _NVGPT,
        replace(_NVGPT, name="nv_steerlm"),
        replace(_NVGPT, name="nv_dpo", default_system="\n", default_label=""),
        _V1,
        replace(_V1, name="vicuna"),
        _LLAMA_2,
        _LLAMA_3,
        _MISTRAL,
        _YI,
        replace(_YI, name="yi"),
        _CHATML,
        replace(_CHATML, name="qwen3", observation=None, tool_format="qwen", reasoning=True),
        Template(name="plain", answer="{content}\n", layout="caption"),
        Template(name="interleaved", layout="document", zero_patch_id=True),
    )
}
TEMPLATES: Registry[Template] = Registry("template", lambda: _BUILT_IN)


def register_template(template: Template) -> None:
    """Make a template available to `model.data.conv_template`, under its name."""
    if template.name == "auto":
        raise ConfigError("The name `auto` means the tokenizer's own template. Choose another.")
    TEMPLATES.register(template.name, template)
