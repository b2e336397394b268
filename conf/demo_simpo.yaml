# The tiny model learns a drawn shape's true colour from pairs, by SimPO, with no reference model.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60

exp_manager:
  name: demo_simpo

model:
  objective: simpo
  simpo:
    beta: 2.5
  data:
    data_path: builtin:shape_pairs
