"""Values that the publishers' own files hold, and that transformers 5 would not write itself."""

import json
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, Qwen2Config
from transformers.image_utils import SizeDict
from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

from nemo_mm.checkpoint.export import export_model
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import hf_config, read_decoder
from nemo_mm.models.processing import build_processor
from nemo_mm.models.rotary import Rotary
from tests.support import text, tiny_families
from tests.support.chats import answer, read, user
from tests.support.commands import nemo_mm


def test_internvl3s_dynamic_rope_is_computed_up_to_the_length_at_which_it_scales():
    values = {"model_type": "qwen2", "max_position_embeddings": 40, "rope_theta": 1e6}
    values["rope_scaling"] = {"factor": 2.0, "rope_type": "dynamic", "type": "dynamic"}
    rotary = Rotary(read_decoder(values, "InternVL3"), torch.device("cpu"))

    def rotation(length):
        host = SimpleNamespace(positions=np.arange(length), grid_positions=None)
        return rotary.of_batch(SimpleNamespace(host=host, put=torch.tensor))

    theirs = Qwen2RotaryEmbedding(Qwen2Config(**values))(torch.zeros(1), torch.arange(40)[None])
    torch.testing.assert_close(rotation(40)[:, :, 0], torch.cat(theirs).chunk(2, -1)[0])
    with pytest.raises(ConfigError, match=r"41 tokens.*dynamic RoPE.*up to 40"):
        rotation(41)


def test_the_switches_of_internvl3_5s_trainer_are_no_reason_to_refuse_it():
    values = {"model_type": "qwen3_moe", "norm_topk_prob": True}
    switches = dict.fromkeys(("debug", "micro_forward", "skip_checkpoint", "use_deepep"), False)
    found = read_decoder(values | switches | {"ep_size": 1}, "InternVL3.5")
    assert found == read_decoder(values, "Qwen3")


def test_reading_a_config_leaves_the_publishers_spellings_for_the_export():
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    values = {
        "model_type": "qwen3_vl",
        "text_config": {"rope_scaling": rope, "rope_theta": 5000000},
        "vision_config": {"model_type": "qwen3_vl"},
    }
    published = deepcopy(values)
    hf_config(values, "Qwen3-VL")
    assert values == published


def rewrite(path, change):
    values = json.loads(Path(path).read_text())
    change(values)
    Path(path).write_text(json.dumps(values))


def exported_shapes(folder):
    """The shapes of a model's stored weights by name, and those of its export."""
    export_model(SavedModel.open(folder, []), Path("export"))
    files = (load_file(f"{place}/model.safetensors") for place in (folder, "export"))
    return [{name: tensor.shape for name, tensor in file.items()} for file in files]


def test_a_tuned_qwen3_6_is_read_and_its_drafting_experts_stay_fused():
    folder = tiny_families.save("qwen3_5_moe")
    note = {"_attn_implementation_autoset": True}  # as transformers 4 left it
    rewrite(f"{folder}/config.json", lambda config: config["vision_config"].update(note))
    weights = load_file(f"{folder}/model.safetensors")
    weights["mtp.layers.0.mlp.experts.down_proj"] = torch.randn(4, 64, 24)
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    published, exported = exported_shapes(folder)
    assert exported == published


@pytest.mark.slow
def test_internvls_video_token_without_a_row_and_its_wrong_frame_size_change_nothing():
    model, processor = tiny_families.build("internvl")
    assert processor.tokenizer.video_token_id == len(processor.tokenizer) - 1
    model.resize_token_embeddings(len(processor.tokenizer) - 1)
    processor.video_processor.size = SizeDict(height=24, width=24)
    for part in (model, processor):
        part.save_pretrained("internvl")
    published, exported = exported_shapes("internvl")
    assert exported == published
    assert "a video" in nemo_mm("verify", "internvl").out


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("opening", ["Q: ", " Q: ", "</s>Q: "])
def test_the_bos_that_a_processor_adds_does_not_cost_the_first_word_its_space(scheme, opening):
    """LLaVA-NeXT's template writes no BOS, and its tokenizer has the scheme `first`."""
    pieces = ["<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    own = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    own.chat_template = (
        f"{{% for m in messages %}}{{{{ {opening!r} if m.role == 'user' else ' ' }}}}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
        "{% endfor %}{{ ' A:' if m.role == 'user' else '</s>' }}{% endfor %}"
    )
    expected = own.encode(f"{opening}Why? A: So.</s>")
    model = text.model_settings("model.data.conv_template=auto")
    made = build_processor(model, resolve_model(model), own)
    (sample,) = read(made, [user("Why?"), answer("So.")]).samples
    assert sample.tokens.tolist() == expected
