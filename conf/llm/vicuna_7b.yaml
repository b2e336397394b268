# @package model.mm_cfg.llm
from_pretrained: lmsys/vicuna-7b-v1.5
model_type: v1
