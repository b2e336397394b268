# @package model.mm_cfg.vision_encoder
from_pretrained: google/siglip-base-patch16-224
