"""Say how vLLM serves an adapter, or why it cannot. The rules follow the source of vLLM 0.36."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.models.family import family_of
from nemo_mm.models.published.settings import read_published
from nemo_mm.utils.hub import ModelFiles

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # `--max-lora-rank` takes no others, but for 1
# These towers and projectors have the same names in vLLM as in transformers. An adapter under a
# name that vLLM's model lacks would be left out in silence.
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_WITH_LORA = (
    *_QWEN_VL,
    *("gemma3", "gemma4", "idefics3", "internvl", "llava", "llava_next", "mistral3", "smolvlm"),
    *("gemma3_text", "gemma4_text", "llama", "mistral", "mixtral", "nemotron", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
)
_WITHOUT_LORA = ("gpt2", "llava_onevision")
# These are the settings of a processor that a run can change, and that a call can override.
_MEDIA_OPTIONS = (
    *("size", "min_pixels", "max_pixels", "do_resize", "do_image_splitting"),
    *("min_patches", "max_patches", "do_pan_and_scan"),
)


@dataclass(frozen=True)
class VllmAdapter:
    spec: ModelSpec
    base: ModelFiles
    has_projector: bool
    """Whether the adapter holds the projector's weights whole."""
    is_base_written: bool
    """Whether the base is the export's own, and so has the run's processor and rounding."""

    def note(self, base: str, folder: str) -> str:
        """Return the command that serves the adapter, or the reasons why none does."""
        if "decoder_start" in self.spec.extra:
            return "vLLM does not serve this adapter, as it takes no encoder-decoder for text."
        if obstacles := self._obstacles():
            return (
                f"vLLM cannot serve this adapter: {'; '.join(obstacles)}. For vLLM, export the run "
                f"merged, without --adapter.{self._way_to_an_adapter()}"
            )
        kind, command = self._model_type(), shlex.join(self._command(base, folder))
        condition = "" if kind in _WITH_LORA else f", if its list of models has LoRA for {kind}"
        return f"vLLM serves it as the model `tuned`{condition}:\n\n    {command}"

    def _obstacles(self) -> list[str]:
        assert self.spec.lora is not None
        kind, rank, bits = self._model_type(), self.spec.lora.rank, self.spec.quantization_bit
        encoders = " and ".join(self._adapted_encoders())
        is_padded = self.spec.tower and self.spec.tower.aspect == "pad"
        found = {
            f"its class for {kind} takes no LoRA": kind in _WITHOUT_LORA,
            "the projector was trained whole, and vLLM refuses `modules_to_save`": (
                self.has_projector
            ),
            f"vLLM may leave out the adapters on the {encoders} of {kind}": (
                encoders and kind not in _QWEN_VL
            ),
            f"its rank of {rank} exceeds vLLM's limit of {_RANKS[-1]}": rank > _RANKS[-1],
            f"it was trained on a base in {bits} bits, which vLLM would not round alike": (
                bits and not self.is_base_written
            ),
            "it was trained on padded images, and the base's processor does not pad": (
                is_padded and "do_pad" in self._changed_settings()["image_processor"]
            ),
        }
        return [obstacle for obstacle, applies in found.items() if applies]

    def _way_to_an_adapter(self) -> str:
        if not self.has_projector or len(self._obstacles()) > 1:
            return ""
        return " To serve an adapter instead, train with model.mm_cfg.freeze_mm_mlp_adapter=true."

    def _command(self, base: str, folder: str) -> list[str]:
        """vLLM reads only the matrices from an adapter's folder, unless it is told otherwise."""
        assert self.spec.lora is not None
        rank = next(limit for limit in _RANKS if limit >= self.spec.lora.rank)
        words = ["vllm", "serve", base]
        if self.base.revision:
            words += ["--revision", self.base.revision]
        words += ["--enable-lora", "--max-lora-rank", str(rank)]
        words += ["--lora-modules", f"tuned={folder}"]
        words += ["--tokenizer", folder, "--generation-config", folder]
        if self._adapted_encoders():
            words.append("--enable-tower-connector-lora")
        if options := self._processor_options():
            words += ["--mm-processor-kwargs", json.dumps(options)]
        return words

    def _processor_options(self) -> dict[str, Any]:
        images, videos = (
            {name: value for name, value in changed.items() if name in _MEDIA_OPTIONS}
            for changed in self._changed_settings().values()
        )
        if self._model_type() not in _QWEN_VL:  # vLLM counts their tiles by the top level's keys
            return images if self.spec.published or "do_image_splitting" in images else {}
        scoped = {"images_kwargs": images, "videos_kwargs": videos}
        return {scope: options for scope, options in scoped.items() if options}

    def _changed_settings(self) -> dict[str, dict[str, Any]]:
        """Return where the run's image and video processors differ from the base's."""
        ours: dict[str, Any] = {}
        theirs: dict[str, Any] = {}
        if self.spec.tower and not self.is_base_written:
            if self.spec.published:
                ours, theirs = self.spec.published.processor, read_published(self.base).processor
            else:
                files = family_of(self.spec).processor_files(self.spec)
                ours = {"image_processor": files.get("preprocessor_config.json", {})}
                theirs = {"image_processor": self.base.image_settings()}
        return {
            part: {
                name: value
                for name, value in ours.get(part, {}).items()
                if value != theirs.get(part, {}).get(name)
            }
            for part in ("image_processor", "video_processor")
        }

    def _adapted_encoders(self) -> list[str]:
        return sorted(self.spec.adapted_parts() - {"llm"}, reverse=True)

    def _model_type(self) -> str:
        return str(self.base.model_config().get("model_type"))
