"""Tiny transformers models on disk, and our model built from them."""

from contextlib import contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from nemo_mm.config import load_config
from nemo_mm.data.text.tokenizer_files import built_in
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import WeightsError
from nemo_mm.hub import locate
from nemo_mm.training.job import check_layout, prepare_job
from nemo_mm.weights.checkpoint import find_checkpoint

VOCABULARY = 400  # more than the built-in tokenizer has, as with Qwen


def _shaken(model):
    """transformers starts biases at 0 and norms at 1, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.eval()


def save_decoder(folder, family="llama", **options):
    torch.manual_seed(0)
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
    }
    model = _shaken(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | options))
    )
    model.save_pretrained(folder)
    built_in().save_pretrained(folder)
    return model


def save_tower(folder, family="clip", seed=1):
    from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        f"{family}_vision_model",
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=24,
        patch_size=8,
    )
    model = _shaken(AutoModel.from_config(config))
    if family == "clip":
        processor = CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    else:
        processor = SiglipImageProcessorPil(size={"height": 24, "width": 24})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def pretrained(llm, tower=None):
    """Overrides that put these folders in the place of the demo's random parts."""
    vision = [f"model.mm_cfg.vision_encoder.from_pretrained={tower}"] if tower else []
    return [
        "~llm",
        f"model.mm_cfg.llm.from_pretrained={llm}",
        *["~vision_encoder"] * bool(tower),
        *vision,
    ]


@contextmanager
def built(overrides):
    """This rank's job, runtime and filled model."""
    config, ranks = load_config(overrides), Ranks.from_environment()
    layout, architecture = check_layout(config, ranks)
    machine = inspect_machine(config.trainer, config.model, ranks, architecture.decoder.kv_channels)
    job = prepare_job(config, ranks, layout, architecture)

    from nemo_mm.engine.runtime import Runtime
    from nemo_mm.models.assembly import build_model
    from nemo_mm.weights.loading import load_weights

    with Runtime(ranks, layout, machine, config.trainer) as runtime:
        model = build_model(architecture, job.vocabulary, config.model, job.layers, runtime)
        load_weights(model, config.model, None, None)
        yield job, runtime, model


def whole_tensors(shards_of_ranks):
    """Join (key, whole shape, slices, values) from all ranks; copies must agree."""
    tensors = {}
    for key, shape, slices, values in (shard for shards in shards_of_ranks for shard in shards):
        target = tensors.setdefault(key, torch.full(shape, torch.nan))[slices]
        values = torch.as_tensor(values)
        assert target.isnan().all() or torch.allclose(target, values, atol=1e-6), key
        target.copy_(values)
    return tensors


def portable(shards):
    return [(s.key, s.whole_shape, s.slices, s.data.float().cpu().numpy().copy()) for s in shards]


def downloaded(name):
    """The folder of a hub model. Without a network, the test is skipped."""
    try:
        return locate(name, "the test").weight_files()[0].parent
    except WeightsError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")


def saved_tensors(run):
    """Weights and optimizer state in a run's newest checkpoint."""
    from nemo_mm.engine.tensor_files import StoredTensors

    stored = StoredTensors(find_checkpoint(run).folder)
    return {key: stored.read(key) for key in stored.shapes}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in found if not torch.equal(found[key], expected[key])] == []
