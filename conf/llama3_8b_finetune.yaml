# LLaVA's second stage with Llama 3 8B: train the projector and the language model.
defaults:
  - llm: llama3_8b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: llama3_8b_finetune

model:
  encoder_seq_length: 8192
  optim:
    lr: 2e-6
    sched:
      min_lr: 2e-8
