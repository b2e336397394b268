# The tiny model learns to prefer a drawn shape's true colour to another.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60

exp_manager:
  name: demo_dpo

model:
  objective: dpo
  dpo:
    beta: 0.5
  data:
    data_path: builtin:shape_pairs
