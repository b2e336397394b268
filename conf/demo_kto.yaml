# The tiny model learns a drawn shape's colour by KTO, from single answers that are good or bad.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60

exp_manager:
  name: demo_kto

model:
  objective: kto
  kto:
    beta: 0.5
  data:
    data_path: builtin:shape_pairs
