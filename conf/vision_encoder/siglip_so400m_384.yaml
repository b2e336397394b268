# @package model.mm_cfg.vision_encoder
from_pretrained: google/siglip-so400m-patch14-384
