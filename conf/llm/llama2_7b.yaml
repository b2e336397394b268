# @package model.mm_cfg.llm
from_pretrained: meta-llama/Llama-2-7b-chat-hf
model_type: llama_2
