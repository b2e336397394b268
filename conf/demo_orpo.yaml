# The tiny model learns a drawn shape's true colour from pairs, by ORPO, with no reference model.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60

exp_manager:
  name: demo_orpo

model:
  objective: orpo
  orpo:
    beta: 0.5
  data:
    data_path: builtin:shape_pairs
