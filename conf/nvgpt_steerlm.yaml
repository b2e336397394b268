# Fine-tune a Nemotron model on SteerLM records, with NeVA's hyperparameters.
defaults:
  - llm: nemotron_8b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

trainer:
  max_steps: 4900

exp_manager:
  name: nvgpt_steerlm

model:
  global_batch_size: 32
  data:
    conv_template: nv_steerlm
    image_aspect_ratio: square
  optim:
    sched:
      warmup_steps: 200
