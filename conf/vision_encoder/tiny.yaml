# @package model.mm_cfg.vision_encoder
# A CLIP-style tower with random weights: 16 features from an image of 32 pixels a side.
model_type: clip
crop_size: [32, 32]
patch_dim: 8
hidden_size: 64
num_layers: 2
num_attention_heads: 4
