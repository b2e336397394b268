# A tiny model learns the colour, shape and side of drawn shapes. No network, a minute on a CPU.
defaults:
  - llm: tiny
  - vision_encoder: tiny
  - _self_

trainer:
  max_steps: 400
  val_check_interval: 200

exp_manager:
  name: demo

model:
  global_batch_size: 16
  micro_batch_size: 4
  encoder_seq_length: 4096
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
    llm:
      freeze: false
    vision_encoder:
      freeze: false
  data:
    data_path: builtin:shapes
    num_workers: 1
  optim:
    lr: 1e-3
    sched:
      warmup_steps: 20
      min_lr: 1e-4
