"""With the same weights and samples, we compute what transformers computes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import LlavaConfig, LlavaForConditionalGeneration

from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import Sample
from tests.support import models
from tests.support.ranks import EP2, PP2, SP, TP2, run_ranks, settings

IMAGE_ID = models.VOCABULARY - 1


def _step(overrides):
    """The weights, loss and gradients of one step, and the samples that it took."""
    with models.built(overrides) as (job, runtime, model):
        weights, (trainer, batch) = (
            models.portable(model.shards()),
            models.trainer(job, runtime, model),
        )
        metrics = models.train_step(trainer, batch)
        gradients = [s for p, place in model.placements.items() for s in place.shards(p.main_grad)]
        taken = [job.data.corpus.parts[0].samples(item)[0] for item in batch.items]
        return weights, metrics["loss"], models.portable(gradients), taken


def _llava(decoder, tower, weights):
    is_clip = tower.config.model_type.startswith("clip")
    config = LlavaConfig(
        vision_config=tower.config,
        text_config=decoder.config,
        image_token_index=IMAGE_ID,
        vision_feature_select_strategy="default" if is_clip else "full",
        tie_word_embeddings=False,
    )
    llava = LlavaForConditionalGeneration(config)
    llava.model.vision_tower = tower
    llava.model.language_model = decoder.model
    llava.lm_head = decoder.lm_head
    llava.model.multi_modal_projector.load_state_dict(
        {
            f"linear_{n}.{kind}": weights[f"projector.{2 * n - 2}.{kind}"]
            for n in (1, 2)
            for kind in ("weight", "bias")
        }
    )
    return llava


def _their_loss(llava, processor, taken, folder):
    total = 0
    for sample in taken:
        ids = torch.tensor(sample.tokens)
        for span in sample.placeholders:
            ids[span.start : span.start + span.length] = IMAGE_ID
        pictures = [Image.open(folder / media_item.source) for media_item in sample.media]
        pixels = processor(pictures, return_tensors="pt").pixel_values if pictures else None
        output = llava(
            input_ids=ids[None], pixel_values=pixels, labels=torch.tensor(sample.labels)[None]
        )
        total = total + output.loss * sample.target_count
    return total / sum(sample.target_count for sample in taken)


def _as_weights(model, folder):
    """Save a model's gradients in the place of its weights."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "tied", "layout"),
    [("clip", False, (1,)), ("siglip", True, (1,)), ("clip", True, (4, TP2, SP, PP2))],
)
def test_loss_and_gradients_equal_llava(family, tied, layout, mixed_data, tmp_path):
    decoder = models.save_decoder("llm", tie_word_embeddings=tied)
    tower, processor = models.save_tower("tower", family)
    overrides = settings(
        "run", mixed_data, *models.pretrained("llm", "tower"), "trainer.gradient_clip_val=0"
    )
    outcomes = run_ranks(layout[0], _step, [*overrides, *layout[1:]])
    weights, gradients = (models.whole_tensors([o[at] for o in outcomes]) for at in (0, 2))
    llava = _llava(decoder, tower, weights)
    loss = _their_loss(llava, processor, outcomes[0][3], mixed_data.parent)
    assert outcomes[0][1] == pytest.approx(loss.item(), rel=1e-5)

    loss.backward()
    _as_weights(decoder, "llm")
    _as_weights(tower, "tower")
    expected = models.whole_tensors([run_ranks(1, _step, overrides)[0][0]])
    for name, parameter in llava.model.multi_modal_projector.named_parameters():
        expected[name.replace("linear_1", "projector.0").replace("linear_2", "projector.2")] = (
            parameter.grad
        )
    assert gradients.keys() == expected.keys()
    for key, gradient in gradients.items():
        torch.testing.assert_close(gradient, expected[key], rtol=1e-4, atol=1e-6, msg=key)
        assert gradient.abs().max() > 1e-6 or key.endswith("k_proj.bias"), key


def _log_probs(overrides, packs):
    with models.built(overrides) as (_, _, model):
        return models.forward(model, [collate(list(enumerate(pack))) for pack in packs])


def _text(seed, length):
    ids = np.random.default_rng(seed).integers(0, 340, length)
    return Sample(ids, ids)


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
DECODERS = {
    "llama": {},
    "llama_tied": {"tie_word_embeddings": True},
    "llama_all_heads": {"num_key_value_heads": 4},
    "llama_biases": {"attention_bias": True, "mlp_bias": True},
    "llama_linear_rope": {
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    },
    "llama_3_rope": {"rope_parameters": LLAMA_3_ROPE},
    "llama_yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 100.0,
            "original_max_position_embeddings": 512,
        }
    },
    "mistral_window": {"sliding_window": 7},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "nemotron": {},
    "mixtral": {"num_local_experts": 4},
}


SPREAD = {"one": (1,), "tp2_pp2": (4, TP2, SP, PP2), "ep2": (2, EP2)}


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize(
    ("name", "layout"), [*product(DECODERS, ["one", "tp2_pp2"]), ("mixtral", "ep2")]
)
def test_decoders_equal_transformers(name, layout, mixed_data):
    decoder = models.save_decoder("llm", name.partition("_")[0], **DECODERS[name])
    layout, pack = SPREAD[layout], [_text(0, 50), _text(1, 23)]
    overrides = settings("run", mixed_data, *models.pretrained("llm"), *layout[1:])
    found = run_ranks(layout[0], _log_probs, overrides, [pack])[-1][0]
    expected = []
    for sample in pack:
        ids = torch.tensor(sample.tokens)
        expected += (
            decoder(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()
        )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_samples_of_a_pack_do_not_see_each_other(mixed_data):
    first, middle, last = _text(0, 20), _text(1, 30), _text(2, 25)
    packs = [[first, middle, last], [first, _text(3, 30), last], [last]]
    before, after, alone = run_ranks(1, _log_probs, settings("run", mixed_data), packs)[0]
    np.testing.assert_array_equal(before[:19], after[:19])
    np.testing.assert_array_equal(before[48:], after[48:])
    assert np.abs(before[19:48] - after[19:48]).min() > 0
    np.testing.assert_allclose(before[48:], alone, atol=1e-5)


@pytest.mark.parametrize("rejected_length", [1, 9])
def test_a_shared_prompt_equals_separate_sequences(rejected_length, mixed_data):
    ids = _text(0, 20 + 6 + rejected_length).tokens
    labels = np.where(np.arange(len(ids)) < 20, -100, ids)
    pair = Sample(ids, labels, answer_starts=(20, 26))
    sides = [
        replace(pair, tokens=ids[rows], labels=labels[rows], answer_starts=())
        for rows in (np.r_[:26], np.r_[:20, 26 : len(ids)])
    ]
    shared, separate = run_ranks(1, _log_probs, settings("run", mixed_data), [[pair], sides])[0]
    assert len(shared) == 6 + rejected_length
    np.testing.assert_allclose(shared, separate, atol=1e-5)


def _new_rows(overrides):
    with models.built(overrides) as (job, _, model):
        return job.vocabulary, models.portable(model.shards())


def test_new_tokens_start_near_the_mean_row_on_any_layout(mixed_data):
    decoder = models.save_decoder("llm", vocab_size=337)
    overrides = settings(
        "run", mixed_data, *models.pretrained("llm"), "model.make_vocab_size_divisible_by=1"
    )
    outcomes = [run_ranks(1, _new_rows, overrides), run_ranks(2, _new_rows, [*overrides, TP2])]
    one, two = (
        models.whole_tensors([shards for _, shards in ranks])["output_layer.weight"]
        for ranks in outcomes
    )
    old = decoder.lm_head.weight.detach()
    assert len(one) == outcomes[0][0][0].size == 337 + 8
    assert torch.equal(one, two) and torch.equal(one[:337], old)
    assert (one[337:] - old.mean(0)).abs().max() < 0.1 * old.std()
    assert len(one[337:].unique(dim=0)) == 8


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("missing", "model.layers.3.mlp.up_proj.weight is missing"),
        ("misshapen", r"up_proj.weight has the shape \(47, 32\)"),
    ],
)
def test_a_bad_weight_on_one_stage_is_named_on_all_ranks(damage, words, mixed_data):
    from safetensors.torch import load_file, save_file

    from nemo_mm.errors import WeightsError
    from tests.support.ranks import Group, train_rank

    models.save_decoder("llm")
    tensors, name = load_file("llm/model.safetensors"), "model.layers.3.mlp.up_proj.weight"
    cut = tensors.pop(name)[:47].clone()
    save_file(tensors | ({name: cut} if damage == "misshapen" else {}), "llm/model.safetensors")
    for outcome in Group(
        2, train_rank, settings("run", mixed_data, *models.pretrained("llm"), PP2)
    ).outcomes():
        with pytest.raises(WeightsError, match=words):
            raise outcome
