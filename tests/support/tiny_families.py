"""Tiny random models of each published family, with offline processors and chat templates."""

import torch
import transformers as t
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

TEXT = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
VIT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"height": 32, "width": 32}
PINS = [[32 * r, 32 * c] for r in (1, 2, 3) for c in (1, 2, 3)]
SMOLVLM_VIDEO_BRANCH = "{% elif line['type'] == 'video' %}{{ '<video>' }}"


def tokenizer(more=(), **named):
    """One token per byte, then pad, BOS, EOS and the family's own tokens."""
    vocab = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<bos>", "<eos>", *named.values(), *more])
    return t.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=named,
    )


def qwen(name):
    tok = tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    ids = {
        f"{k}_token_id": getattr(tok, f"{k}_token_id")
        for k in ("image", "video", "vision_start", "vision_end")
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text, vision = dict(TEXT), {"depth": 3, "num_heads": 2, "patch_size": 4}
    size = {"shortest_edge": 4 * 64, "longest_edge": 64 * 64}
    if name == "qwen2_vl":
        vision |= {"embed_dim": 32, "hidden_size": text["hidden_size"], "mlp_ratio": 2}
    else:
        vision |= {
            "hidden_size": 32,
            "intermediate_size": 48,
            "out_hidden_size": text["hidden_size"],
        }
    if name == "qwen2_5_vl":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    if name.startswith("qwen3"):
        vision |= {"num_position_embeddings": 16}
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    if name.startswith("qwen3_vl"):
        vision |= {"deepstack_visual_indexes": [0, 1]}
    if name.startswith("qwen3_5"):
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text |= {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        }
    if name.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    if name == "qwen3_5_moe":
        text |= {"shared_expert_intermediate_size": 24}
    config = t.AutoConfig.for_model(
        name, text_config=text | {"rope_parameters": rope}, vision_config=vision, **ids
    )
    kind = {"qwen2_vl": t.Qwen2VLProcessor, "qwen2_5_vl": t.Qwen2_5_VLProcessor}.get(
        name, t.Qwen3VLProcessor
    )
    video = t.Qwen3VLVideoProcessor if name.startswith("qwen3") else t.Qwen2VLVideoProcessor
    processor = kind(
        t.Qwen2VLImageProcessor(patch_size=4, size=dict(size)),
        tok,
        video(patch_size=4, size=dict(size), cap_pixels_per_frame=False),
    )
    return config, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def gemma3(name):
    tok = tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    }
    text = TEXT | {
        "sliding_window": 8,
        "query_pre_attn_scalar": 24,
        "rope_parameters": rope,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    config = t.Gemma3Config(
        text_config=text,
        vision_config=VIT | {"vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tok.boi_token_id,
        eoi_token_index=tok.eoi_token_id,
        image_token_index=tok.image_token_id,
    )
    return (
        config,
        t.Gemma3Processor(t.Gemma3ImageProcessor(size=SQUARE), tok, image_seq_length=4),
        tok.boi_token,
    )


def gemma4(name):
    tok = tokenizer(
        ["<|video|>"],
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
    )
    text = TEXT | {
        "sliding_window": 80,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    if name == "gemma4_e":  # like E2B and E4B
        text |= {
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 384,
            "num_kv_shared_layers": 2,
        }
    else:  # like 31B
        text |= {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
        }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 4,
        "position_embedding_size": 256,
    }
    config = t.Gemma4Config(
        text_config=text,
        vision_config=vision,
        audio_config=None,
        image_token_id=tok.image_token_id,
        audio_token_id=tok.audio_token_id,
        video_token_id=tok.convert_tokens_to_ids("<|video|>"),
    )
    processor = t.Gemma4Processor(
        t.Gemma4AudioFeatureExtractor(),
        t.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tok,
        t.Gemma4VideoProcessor(patch_size=4),
    )
    return config, processor, tok.image_token


def internvl(name):
    tok = tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = t.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=dict(VIT),
        image_seq_length=4,
        image_token_id=tok.context_image_token_id,
    )
    processor = t.InternVLProcessor(
        t.GotOcr2ImageProcessor(size=SQUARE, max_patches=6),
        tok,
        t.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=4,
    )
    return config, processor, tok.context_image_token


def llava_next(name):
    tok = tokenizer(image_token="<image>")
    config = t.LlavaNextConfig(
        text_config=TEXT | {"model_type": "llama"},
        image_grid_pinpoints=PINS,
        vision_config=VIT | {"model_type": "clip_vision_model"},
        image_token_index=tok.image_token_id,
    )
    images = t.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=PINS
    )
    return (
        config,
        t.LlavaNextProcessor(
            images,
            tok,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ),
        "<image>",
    )


def llava_onevision(name):
    tok = tokenizer(image_token="<image>", video_token="<video>")
    config = t.LlavaOnevisionConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        image_grid_pinpoints=PINS,
        vision_config=VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        vision_aspect_ratio="anyres_max_4",
        image_token_index=tok.image_token_id,
        video_token_index=tok.video_token_id,
    )
    processor = t.LlavaOnevisionProcessor(
        t.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINS),
        tok,
        t.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        vision_aspect_ratio="anyres_max_4",
    )
    return config, processor, "<image>"


def idefics3(name):
    tiles = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    tok = tokenizer(
        ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        image_token="<image>",
    )
    config = t.AutoConfig.for_model(
        name,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=dict(VIT),
        scale_factor=2,
        image_token_id=tok.image_token_id,
        pad_token_id=256,
    )
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    if name == "smolvlm":  # needs the package num2words
        # As published, its template drops videos, for which transformers has another.
        tok.eos_token = "<end_of_utterance>"
        template = DEFAULT_CHAT_TEMPLATE.replace(SMOLVLM_VIDEO_BRANCH, "")
        images = t.SmolVLMImageProcessor(**sizes)
        videos = t.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=4)
        return config, t.SmolVLMProcessor(images, tok, videos, 4, template), "<image>"
    return (
        config,
        t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), tok, image_seq_len=4),
        "<image>",
    )


def chat_template(image, video):
    """Turns end with EOS, and media parts are written where they stand."""
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role ~ ':\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token ~ '\\n' }}"
        "{% endfor %}{{ 'assistant:\\n' if add_generation_prompt }}"
    )


def describe(name):
    """The model's configuration and its processor."""
    like = {"gemma4_e": "gemma4", "smolvlm": "idefics3"}.get(name, name)
    config, processor, image = (qwen if name.startswith("qwen") else globals()[like])(name)
    video = getattr(processor, "video_token", "") if hasattr(processor, "video_processor") else ""
    if name.startswith("qwen"):
        video = image.replace("image_pad", "video_pad")
    processor.chat_template = processor.chat_template or chat_template(image, video)
    return config, processor


def build(name, attention="sdpa"):
    """The model and its processor."""
    config, processor = describe(name)
    torch.manual_seed(0)
    model = t.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    with torch.no_grad():  # fresh norms, biases and some projectors are 0 or 1, and hide mistakes
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval(), processor


def save(name, folder=None):
    """Write a family's tiny model as its publisher would, and return the folder."""
    for part in build(name):
        part.save_pretrained(folder or name)
    return folder or name
