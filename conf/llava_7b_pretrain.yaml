# The first stage of LLaVA-1.5 7B: train only the projector.
defaults:
  - llm: vicuna_7b
  - vision_encoder: clip_large_336
  - stage: pretrain
  - _self_

exp_manager:
  name: llava_7b_pretrain
