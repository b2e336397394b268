# @package _global_
# Train only the projector, on captions, with the hyperparameters published for LCS-558K.
trainer:
  max_steps: 2170

model:
  global_batch_size: 256
  parallel_layout: auto
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
  data:
    conv_template: plain
    image_aspect_ratio: square
  optim:
    lr: 1e-3
    sched:
      warmup_steps: 70
      min_lr: 2e-5
