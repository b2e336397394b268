# @package model.mm_cfg.llm
from_pretrained: meta-llama/Meta-Llama-3-8B-Instruct
model_type: llama_3
