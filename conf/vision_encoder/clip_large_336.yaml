# @package model.mm_cfg.vision_encoder
from_pretrained: openai/clip-vit-large-patch14-336
