# @package model.mm_cfg.llm
from_pretrained: nvidia/Minitron-8B-Base
model_type: nvgpt
