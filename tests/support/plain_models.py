"""Tiny models for the plain route, and what transformers computes with them."""

import json
from pathlib import Path

import torch
import transformers as t
from tokenizers.processors import TemplateProcessing

from tests.support import parity, tiny_families
from tests.support.samples import write_records
from tests.support.tiny_families import TEXT, chat_template, tokenizer

ROUNDS = [
    [("Which side?", "The left."), ("And now?", "The top.")],
    [("Which colour?", "Red.")],
    [("Is it a ring?", "No, it is a square.")],
]
IDS = {name: TEXT[name] for name in ("vocab_size", "pad_token_id", "eos_token_id")}


def _shaken(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def gpt2():
    """It has dropout, no chat template, and a table of 256 positions."""
    config = t.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=256, bos_token_id=257, **IDS)
    return _shaken(t.AutoModelForCausalLM, config), tokenizer()


def mixtral():
    """Its files hold each expert apart, and the loaded model holds them fused."""
    words = tokenizer()
    words.chat_template = chat_template("", "")
    config = t.MixtralConfig(**TEXT | {"num_hidden_layers": 2}, num_local_experts=4)
    return _shaken(t.AutoModelForCausalLM, config), words


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return _shaken(t.AutoModelForMaskedLM, t.BertConfig(**sizes, **IDS)), tokenizer()


def t5():
    """As in Flan-T5, the head is not the embedding, although the class ties them."""
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    kind = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config = t.T5Config(decoder_start_token_id=256, **sizes, **kind, **IDS)
    model, words = _shaken(t.AutoModelForSeq2SeqLM, config), tokenizer()
    model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    ending = TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 258)])
    words.backend_tokenizer.post_processor = ending
    return model, words


def mistral3():
    words = tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = t.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "num_hidden_layers": 2},
        vision_config=tiny_families.VIT | {"model_type": "pixtral", "image_size": 64},
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
    )
    images = t.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
    processor = t.PixtralProcessor(images, words, 8, 2, chat_template("[IMG]", ""))
    return _shaken(t.AutoModelForImageTextToText, config), processor


def gemma4():
    """Like the published ones, it has an encoder of sound, and buffers that only the files give."""
    model, processor = tiny_families.build("gemma4")
    config, sizes = model.config, {"hidden_size": 16, "num_attention_heads": 2}
    config.audio_config = t.Gemma4AudioConfig(num_hidden_layers=1, output_proj_dims=16, **sizes)
    config.vision_config.use_clipped_linears = True
    model = _shaken(t.AutoModelForImageTextToText, config)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "output_max")):  # the latter has no axis
            buffer.fill_(0.8)
    return model, processor


def save(name):
    """Write the model into a folder of its name, and `data.jsonl`. Return the chats."""
    model, processor = globals()[name]() if name in globals() else tiny_families.build(name)
    model.save_pretrained(name)
    processor.save_pretrained(name)
    if isinstance(processor, t.ProcessorMixin):
        return parity.write_data(has_video=name.startswith(("gemma4", "qwen")))
    chats = [
        [
            {"role": role, "content": text}
            for one in rounds
            for role, text in zip(("user", "assistant"), one, strict=True)
        ]
        for rounds in ROUNDS
    ]
    write_records("data.jsonl", [{"messages": chat} for chat in chats])
    return chats


def load(folder):
    """The class that the folder names, and its processor or tokenizer."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, report = getattr(t, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    has_media = Path(folder, "processor_config.json").exists()
    return model, (t.AutoProcessor if has_media else t.AutoTokenizer).from_pretrained(folder)


def their_calls(model, processor, chats, samples):
    """The arguments of one call of the model for each sample, with `labels`."""
    if model.config.is_encoder_decoder:
        texts = [[message["content"] for message in chat] for chat in chats]
        return [
            processor("\n".join(text[:at]), text_target=text[at], return_tensors="pt")
            for text in texts
            for at in range(1, len(text), 2)
        ]
    calls = []
    for chat, sample in zip(chats, samples, strict=True):
        call = {"input_ids": torch.tensor(sample.tokens[None]).long()}
        if isinstance(processor, t.ProcessorMixin):
            call = dict(parity.their_inputs(processor, chat))
            assert call["input_ids"][0].tolist() == sample.tokens.tolist()
        calls.append(call | {"labels": torch.tensor(sample.labels[None]).long()})
    return calls


def summed_loss(model, call):
    """transformers' own loss, times the number of tokens that it is the mean of."""
    return model(**call).loss * count_targets(model, call)


def count_targets(model, call):
    return int((call["labels"][0, 0 if model.config.is_encoder_decoder else 1 :] >= 0).sum())


def mean_loss(model, calls):
    total = sum(summed_loss(model, call) for call in calls)
    return total / sum(count_targets(model, call) for call in calls)
