"""`.nemo` archives. These are written here, with Megatron's checkpoint code and NeMo's names."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.errors import UserError
from nemo_mm.utils.patching import Patches
from tests.support import models
from tests.support.models import logits
from tests.support.ranks import PP2, TP2, curve, run_ranks, train
from tests.support.text import MISTRAL_FILE

TOKENIZER = "0" * 32 + "_tokenizer.model"
SHAPE = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "layernorm_epsilon": 1e-6,
    "activation": "fast-swiglu",
    "mcore_gpt": True,
    "precision": "${trainer.precision}",
    "tokenizer": {"library": "sentencepiece", "type": None, "model": f"nemo:{TOKENIZER}"},
}
MEDIA = "embedding.word_embeddings."
PROJECTOR = MEDIA + "adapter_layer.mm_projector_adapter.mm_projector."
OLDER = {
    "decoder.": "language_model.encoder.",
    "embedding.": "language_model.embedding.",
    "output_layer.": "language_model.output_layer.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}
WITH_TOKENIZER = (f"model.tokenizer.model={MISTRAL_FILE}", "model.data.conv_template=v1")


def nemo_names(decoder):
    weights = {
        MEDIA + "weight": torch.nn.functional.pad(
            decoder.model.embed_tokens.weight, (0, 0, 0, 128), value=9
        ),
        "output_layer.weight": torch.nn.functional.pad(
            decoder.lm_head.weight, (0, 0, 0, 128), value=9
        ),
        "decoder.final_layernorm.weight": decoder.model.norm.weight,
    }
    for number, layer in enumerate(decoder.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        groups = [
            part.weight.view(2, -1, 32)
            for part in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        inner = {
            "self_attention.linear_qkv.weight": torch.cat(groups, 1).flatten(0, 1),
            "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
            "self_attention.linear_proj.weight": attention.o_proj.weight,
            "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc2.weight": mlp.down_proj.weight,
        }
        weights |= {f"decoder.layers.{number}.{name}": value for name, value in inner.items()}
    return {name: value.detach() for name, value in weights.items()}


def _save_with_megatron(folder):
    import torch.distributed as dist
    from megatron.core import dist_checkpointing

    from nemo_mm.engine import cpu_stand_in

    cpu_stand_in.install(Patches())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.cuda.synchronize = torch.cuda.current_device = lambda *_: (
        "cpu"
    )  # its writer is not part of a run
    state = {}
    for name, value in torch.load("weights.pt").items():
        parts = name.split(".")
        is_layer = parts[1:3] == ["decoder", "layers"]
        key, stacking = (
            (".".join(parts[:3] + parts[4:]), [(0, int(parts[3]), 4)]) if is_layer else (name, [])
        )
        state[name] = dist_checkpointing.ShardedTensor.from_rank_offsets(
            key, value, *stacking, prepend_axis_num=len(stacking)
        )
    dist_checkpointing.save(state, folder)


def archive(name, weights, config, layout="ckpt"):
    folder = Path(f"{name}.content")
    (folder / "model_weights").mkdir(parents=True)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(SHAPE | config))
    shutil.copy(MISTRAL_FILE, folder / TOKENIZER)
    for ours, theirs in OLDER.items() if layout == "older" else ():
        weights = {key.replace(ours, theirs): value for key, value in weights.items()}
    named = {
        ("model.module." if layout == "older" else "model.") + key: value
        for key, value in weights.items()
    }
    torch.save(named, "weights.pt" if layout == "torch_dist" else folder / "model_weights.ckpt")
    if layout == "torch_dist":
        run_ranks(1, _save_with_megatron, str(folder / "model_weights"))
    with tarfile.open(name, "w:gz" if layout == "older" else "w") as file:
        file.add(folder, ".")
    return name


@pytest.fixture
def decoder():
    return models.save_decoder("llm", vocab_size=32000)


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize("layout", ["torch_dist", "ckpt", "older"])
def test_a_language_model_equals_the_same_weights_from_transformers(layout, decoder):
    path = archive("llm.nemo", nemo_names(decoder), {}, layout)
    question = {"prompt": "Why is fog grey?"}
    (found,) = logits(path, question, overrides=["model.data.conv_template=v1"])
    np.testing.assert_array_equal(found, logits("llm", question, overrides=WITH_TOKENIZER)[0])


@pytest.mark.slow
def test_training_starts_from_an_archive_under_any_layout(decoder, mixed_data):
    path = archive("llm.nemo", nemo_names(decoder), {}, "torch_dist")
    common = (
        "trainer.max_steps=2",
        "model.data.conv_template=v1",
        "exp_manager.create_checkpoint_callback=false",
    )
    found = train("nemo", mixed_data, *models.pretrained(path), *common, TP2, PP2, ranks=4)
    expected = train("folder", mixed_data, *models.pretrained("llm"), *common, *WITH_TOKENIZER)
    assert curve(found) == pytest.approx(curve(expected), rel=1e-4)


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize("content", ["projector", "lora", "all"])
def test_a_neva_archive_holds_only_what_was_trained(content, decoder, question, mixed_data):
    tower, _ = models.save_tower("tower")
    projector = {"weight": torch.randn(32, 24) / 5, "bias": torch.randn(32)}
    weights = {PROJECTOR + name: value for name, value in projector.items()}
    config = {
        "mm_cfg": {
            "llm": {
                "from_pretrained": "/elsewhere/llm.nemo",
                "freeze": content != "all",
                "model_type": "v1",
            },
            "vision_encoder": {
                "from_pretrained": "tower",
                "from_hf": True,
                "vision_select_layer": -1,
            },
            "mm_mlp_adapter_type": "linear",
        },
        "data": {"conv_template": "plain", "image_aspect_ratio": "pad"},
    }
    base = archive("llm.nemo", nemo_names(decoder), {})
    if content == "all":
        weights |= nemo_names(decoder) | {
            f"{MEDIA}vision_encoder.vision_model.{name.removeprefix('vision_model.')}": t
            for name, t in tower.state_dict().items()
        }
    if content == "lora":
        config["peft"] = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 2, "alpha": 4}}
        for number, layer in enumerate(decoder.model.layers):
            down, up = torch.randn(2, 32) / 5, torch.randn(64, 2) / 5
            prefix = f"decoder.layers.{number}.self_attention.adapter_layer.lora_kqv_adapter."
            weights |= {prefix + "linear_in.weight": down, prefix + "linear_out.weight": up}
            for name, change in zip(
                "qkv", (2 * up @ down).view(2, 32, 32).split([16, 8, 8], 1), strict=True
            ):
                getattr(layer.self_attn, f"{name}_proj").weight.data += change.flatten(0, 1)
        decoder.save_pretrained("llm")
    path = archive("neva.nemo", weights, config)
    (found,) = logits(
        path, question, overrides=[f"model.mm_cfg.llm.from_pretrained={base}"] * (content != "all")
    )

    torch.save(
        {f"mm_projector.{name}": value for name, value in projector.items()}, "projector.bin"
    )
    options = (
        "vision_encoder.from_pretrained=tower",
        "vision_encoder.vision_select_layer=-1",
        "pretrain_mm_mlp_adapter=projector.bin",
    )
    parts = [
        *WITH_TOKENIZER,
        "model.data.image_aspect_ratio=pad",
        *(f"model.mm_cfg.{option}" for option in options),
    ]
    np.testing.assert_allclose(found, logits("llm", question, overrides=parts)[0], atol=1e-4)


class Payload:
    def __reduce__(self):
        return Path("ran").mkdir, ()


@pytest.mark.parametrize(
    ("member", "words"),
    [
        ("./model_weights/model.embedding.weight/.zarray", "the zarr layout"),
        ("./mp_rank_00/model_weights.ckpt", "the per-rank layout"),
        ("./tp_rank_00_pp_rank_000/model_weights.ckpt", "the per-rank layout"),
        ("../../../../escaped", "points outside"),
        ("link", "is a link"),
        ("./model_weights.ckpt", "holds more than tensors"),
    ],
)
def test_other_layouts_and_harmful_archives_are_refused(member, words):
    path, content = archive("a.nemo", {}, {}), io.BytesIO()
    torch.save({"model.weight": Payload()}, content)
    with tarfile.open(path, "a") as file:
        info = tarfile.TarInfo(member)
        info.size, info.linkname = content.tell() * (member != "link"), "elsewhere"
        info.type = tarfile.SYMTYPE if member == "link" else tarfile.REGTYPE
        file.addfile(info, io.BytesIO(content.getvalue()))
    with pytest.raises(UserError, match=words):
        SavedModel.open(
            path, ["model.data.conv_template=v1", "model.data.cache_dir=cache"]
        ).weights.identity()
    assert not Path("ran").exists() and not list(Path().rglob("escaped"))


def test_an_unsupported_model_is_refused_by_its_key():
    with pytest.raises(UserError, match="only rotary positions"):
        SavedModel.open(archive("a.nemo", {}, {"position_embedding_type": "learned_absolute"}))
