# @package _global_
# Train the projector and the language model, with the hyperparameters published for LLaVA-1.5's
# 665K mix. Give it the first stage's run in model.restore_from_path.
trainer:
  max_steps: 5190

model:
  global_batch_size: 128
  parallel_layout: auto
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
    llm:
      freeze: false
  data:
    image_aspect_ratio: pad
  optim:
    lr: 2e-5
    sched:
      warmup_steps: 150
      min_lr: 2e-7
