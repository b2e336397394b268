# The first stage of LLaVA-1.5 13B: train only the projector.
defaults:
  - llm: vicuna_13b
  - vision_encoder: clip_large_336
  - stage: pretrain
  - _self_

exp_manager:
  name: llava_13b_pretrain
