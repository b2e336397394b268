# @package model.mm_cfg.llm
from_pretrained: mistralai/Mixtral-8x7B-Instruct-v0.1
model_type: mistral
