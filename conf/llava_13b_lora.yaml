# The second stage of LLaVA-1.5 13B, with LoRA.
defaults:
  - llm: vicuna_13b
  - vision_encoder: clip_large_336
  - stage: lora
  - _self_

exp_manager:
  name: llava_13b_lora
