# GRPO with LoRA on a published model. Give it model.restore_from_path, model.data.data_path and
# model.grpo.reward_funcs.
defaults:
  - finetune
  - _self_

trainer:
  log_every_n_steps: 1

exp_manager:
  name: grpo

model:
  objective: grpo
  global_batch_size: 8
  grpo:
    reward_funcs: [exact_match]
  optim:
    lr: 2e-5
