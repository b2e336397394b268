# The second stage of LLaVA-1.5 7B: train the projector and the language model.
defaults:
  - llm: vicuna_7b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: llava_7b_finetune
