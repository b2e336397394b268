# The second stage of LLaVA-1.5 13B: train the projector and the language model.
defaults:
  - llm: vicuna_13b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: llava_13b_finetune
