# @package model.mm_cfg.llm
from_pretrained: mistralai/Mistral-7B-Instruct-v0.2
model_type: mistral
