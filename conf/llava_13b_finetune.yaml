# LLaVA-1.5 13B: fine-tuning.
defaults:
  - llm: vicuna_13b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: llava_13b_finetune
