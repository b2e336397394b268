# `smol` with DPO on preference pairs. To go on from a `smol` run, set model.restore_from_path.
defaults:
  - smol
  - _self_

exp_manager:
  name: smol_dpo

model:
  objective: dpo
  optim:
    lr: 1e-5
    sched:
      min_lr: 1e-6
