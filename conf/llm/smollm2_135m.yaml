# @package model.mm_cfg.llm
from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
