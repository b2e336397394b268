# From random weights and rewards alone, the tiny model learns to name a drawn shape's colour.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60
  log_every_n_steps: 1

exp_manager:
  name: demo_grpo

model:
  objective: grpo
  grpo:
    reward_funcs: [exact_match]
    num_generations: 32
    max_completion_length: 1
  data:
    data_path: builtin:shape_prompts
