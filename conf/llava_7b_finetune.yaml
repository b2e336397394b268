# LLaVA-1.5 7B: fine-tuning.
defaults:
  - llm: vicuna_7b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: llava_7b_finetune
