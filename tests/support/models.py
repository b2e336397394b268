"""Tiny transformers models on disk, and our model built from them."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config import load_config
from nemo_mm.data.text.tokenizer_files import built_in
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import WeightsError
from nemo_mm.training.setup import check_layout, prepare_setup
from nemo_mm.training.state import TrainState
from nemo_mm.utils.hub import locate
from tests.support.ranks import run_ranks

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
    layout, spec = check_layout(config, ranks)
    machine = inspect_machine(config.trainer, config.model, ranks, spec.decoder.kv_channels)
    job = prepare_setup(config, ranks, layout, spec)

    from nemo_mm.checkpoint.load import load_weights
    from nemo_mm.engine.runtime import Runtime
    from nemo_mm.models.build import build_model

    with Runtime(ranks, job.dims, machine, config.trainer) as runtime:
        media = job.processor.media
        model = build_model(spec, job.vocabulary, config.model, job.layers, runtime, media)
        load_weights(model.placements, WeightLoader(spec, config.model, job.cache))
        model.check_loaded()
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


def forward(model, batches):
    """On the last stage, each micro-batch's log-probabilities."""
    from nemo_mm.engine.pipeline import run_forward

    on_cpu = [DeviceBatch(batch, torch.device("cpu")) for batch in batches]
    return run_forward(model.chunks, on_cpu, lambda output, _: output.log_probs.numpy())


def trainer(setup, runtime, model):
    """With the first step's batch."""
    from nemo_mm.training.dataloader import StepLoader
    from nemo_mm.training.trainer import Trainer

    loader = StepLoader(setup, runtime, TrainState())
    with loader.training() as batches:
        return Trainer(setup, runtime, model, loader, None, None), next(batches)


def train_step(trainer, batch):
    """The step's metrics."""
    trainer.meter.add(1, batch, trainer.train_step(batch, 1))
    return trainer.meter.read(0, 0)


def _logits(location, records, overrides):
    from dataclasses import replace
    from pathlib import Path

    from nemo_mm.config.data_schema import SourceOptions
    from nemo_mm.data.batches.micro_batch import collate
    from nemo_mm.data.sample import Sample
    from nemo_mm.inference.prompts import Question, prompt_sample
    from nemo_mm.inference.trained_model import TrainedModel

    found = []
    with TrainedModel(location, ["trainer.accelerator=cpu", *overrides]) as model:
        library = model.processor.library(SourceOptions(), Path())
        for question in (Question("test", record) for record in records):
            prompt = prompt_sample(question.conversation(question.text), model.processor, library)
            tokens = np.append(prompt.tokens, 0)
            batch = collate(
                [(0, Sample(tokens, tokens, prompt.media, prompt.placeholders))], alignment=1
            )
            found.append(
                model.logits(replace(batch, pixels=list(map(library.load, batch.media)))).numpy()
            )
    return found


def logits(location, *records, overrides=()):
    """[tokens, vocabulary] for each prompt, as `nemo-mm generate` would put it to the model."""
    return run_ranks(1, _logits, str(location), records, overrides)[0]


def their_logits(folder, record, model=None, **options):
    """The same from plain transformers, given raw messages and the picture."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, backend="pil", **options)
    if model is None:
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
    parts = [
        {"type": "image", "image": Image.open(record["image"])},
        {"type": "text", "text": record["prompt"]},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        return model(**inputs).logits[0].numpy()


# In the manner of LLaVA-1.5's: pictures go first, and neither BOS nor EOS is written.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role.upper() ~ ': ' if m.role != 'system' }}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text ~ ' ' }}{% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def save_llava(folder, family="clip", dtype=torch.float32, chat_template=LLAVA_TEMPLATE, **kind):
    """`kind` may give a related model's `model_type`, and its other settings."""
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoModelForImageTextToText, LlavaProcessor

    decoder, (tower, pictures) = (
        save_decoder(f"{folder}_llm"),
        save_tower(f"{folder}_tower", family),
    )
    tokenizer, is_clip = built_in(), family == "clip"
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{bos[0]} $A", special_tokens=[bos]
    )
    strategy = {"vision_feature_select_strategy": "default" if is_clip else "full"}
    config = AutoConfig.for_model(
        vision_config=tower.config,
        text_config=decoder.config,
        image_token_index=len(tokenizer) - 1,
        tie_word_embeddings=False,
        **kind or {"model_type": "llava"} | strategy,
    )
    model = _shaken(AutoModelForImageTextToText.from_config(config)).to(dtype)
    model.save_pretrained(folder)
    LlavaProcessor(
        pictures,
        tokenizer,
        8,
        chat_template=chat_template,
        num_additional_image_tokens=int(is_clip),
        **strategy,
    ).save_pretrained(folder)
    return model


# In the manner of SmolVLM's, with the built-in tokenizer's start and end.
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def save_smolvlm(folder):
    """With a processor that would split images, as the published one does."""
    from transformers import (
        AutoModelForImageTextToText,
        Idefics3Config,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    tokenizer = built_in()
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
    config = Idefics3Config(
        vision_config={"image_size": 32, "patch_size": 8, "num_attention_heads": 2, **sizes},
        text_config=save_decoder(f"{folder}_llm").config,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
        tie_word_embeddings=False,
    )
    model = _shaken(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=SMOLVLM_TEMPLATE
    )
    processor.save_pretrained(folder)
    return model


def restored(location):
    """Overrides that put a whole model in the place of the demo's."""
    return [
        "~llm",
        "~vision_encoder",
        "~model.mm_cfg.mm_mlp_adapter_type",
        f"model.restore_from_path={location}",
    ]
