# DPO with the nv_dpo template, for one epoch. Give it an SFT run in model.restore_from_path.
defaults:
  - llm: nemotron_8b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

trainer:
  max_steps: null

exp_manager:
  name: nvgpt_dpo

model:
  objective: dpo
  global_batch_size: 64
  data:
    conv_template: nv_dpo
    image_aspect_ratio: null
  optim:
    lr: 1e-6
    sched:
      warmup_ratio: 0.1
      min_lr: 0
