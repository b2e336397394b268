"""Load a tokenizer from the hub, a folder or a SentencePiece file, or make the built-in one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_mm.config.parts_schema import TokenizerConfig
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.utils.files import read_json
from nemo_mm.utils.hub import ModelFiles, locate

LEADING_SPACE = "nemo_mm_leading_space"
"""Marks a tokenizer that, like SentencePiece, puts one space before the whole text."""

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Whole tokens in the built-in tokenizer, to keep the demos' samples short. All else is bytes.
_WORDS = """user assistant system What Which Where When Is is it the a in on of colour shape side
half picture clip move does red green blue yellow purple orange square ring triangle
left right top bottom up down Describe first"""


def load_tokenizer(settings: TokenizerConfig, of_model: ModelFiles | None) -> Any:
    """Load a tokenizer of transformers, backed by the `tokenizers` library."""
    if settings.model:
        return from_sentencepiece(Path(settings.model).expanduser())
    if settings.library == "megatron" and not of_model:
        raise ConfigError(
            "model.tokenizer.library=megatron is not supported. Give a SentencePiece file in "
            "model.tokenizer.model, or set library=huggingface and a name or folder in `type`."
        )
    if settings.type:
        return from_folder(locate(settings.type, "model.tokenizer.type").folder())
    if of_model:
        path = Path(of_model.name)
        return from_sentencepiece(path) if path.is_file() else from_folder(of_model.folder())
    if settings.library == "builtin":
        return built_in()
    raise ConfigError("There is no tokenizer. Set model.tokenizer.type or model.tokenizer.model.")


def from_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
        raise ConfigError(f"{folder} holds no tokenizer. Name one in model.tokenizer.type.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each back end raises its own kinds
        raise ConfigError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer in {folder} gives no character offsets. Add its tokenizer.json, or "
            "name its SentencePiece file in model.tokenizer.model."
        )
    if (of_processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(of_processor)["chat_template"]
    _restore_listed_tokens(tokenizer, folder / "tokenizer_config.json")
    return tokenizer


def _restore_listed_tokens(tokenizer: Any, settings: Path) -> None:
    """Put back the `additional_special_tokens`, such as Qwen's marks around a box.

    transformers 5.17 drops them if the file also has `extra_special_tokens`, as the files of
    version 4 do. Inside a message they would then be split like any text.
    """
    if tokenizer.extra_special_tokens or not settings.exists():
        return
    listed = read_json(settings).get("additional_special_tokens") or []
    tokenizer.extra_special_tokens = [
        token["content"] if isinstance(token, dict) else token for token in listed
    ]


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` reports a full disk as a bare Exception
        raise OSError(str(error)) from error


def built_in(words: Sequence[str] = tuple(_WORDS.split())) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [space + word for word in words for space in ("", "Ġ") if space or word[1:]]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=_CHATML,
    )


def from_sentencepiece(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from tokenizers import AddedToken, Tokenizer, decoders
    from transformers import PreTrainedTokenizerFast

    proto = ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise ConfigError(
            f"model.tokenizer.model={path} cannot be read as a SentencePiece file: {error}"
        ) from error
    if not proto.pieces:
        raise ConfigError(f"model.tokenizer.model={path} holds no SentencePiece model.")
    backend = Tokenizer(_piece_model(proto))
    backend.normalizer = _piece_normalizer(proto.normalizer_spec)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    kinds = ModelProto.SentencePiece
    for piece in proto.pieces:
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED):
            special = piece.type != kinds.USER_DEFINED
            backend.add_tokens([AddedToken(piece.piece, special=special, normalized=not special)])
    numbers = {
        f"{name}_token": getattr(proto.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk")
    }
    named = {name: proto.pieces[number].piece for name, number in numbers.items() if number >= 0}
    leading_space = {LEADING_SPACE: proto.normalizer_spec.add_dummy_prefix}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named, **leading_space)


def _piece_model(proto: Any) -> Any:
    from tokenizers import models
    from transformers.tokenization_utils_base import generate_merges

    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
    vocabulary = {piece.piece: number for number, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = generate_merges(vocabulary, scores)
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(
        vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback
    )


def _piece_normalizer(spec: Any) -> Any:
    from tokenizers import Regex, normalizers

    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
