# LLaVA's first stage with Llama 3 8B: train only the projector.
defaults:
  - llm: llama3_8b
  - vision_encoder: clip_large_336
  - stage: pretrain
  - _self_

exp_manager:
  name: llama3_8b_pretrain

model:
  encoder_seq_length: 8192
