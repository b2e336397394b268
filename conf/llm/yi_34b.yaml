# @package model.mm_cfg.llm
from_pretrained: NousResearch/Nous-Hermes-2-Yi-34B
model_type: yi_34b
