# The second stage of LLaVA-1.5 7B, with LoRA.
defaults:
  - llm: vicuna_7b
  - vision_encoder: clip_large_336
  - stage: lora
  - _self_

exp_manager:
  name: llava_7b_lora
