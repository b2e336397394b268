# `demo_dpo` with MPO, which adds up the losses of DPO, BCO and fine-tuning on the chosen answers.
defaults:
  - demo_dpo
  - _self_

exp_manager:
  name: demo_mpo

model:
  dpo:
    loss_type: [sigmoid, bco_pair, sft]
    loss_weights: [0.8, 0.2, 1.0]
