# @package model.mm_cfg.llm
from_pretrained: lmsys/vicuna-13b-v1.5
model_type: v1
