# A tiny video reward model learns that pale clips look worse, and flickering ones move worse.
defaults:
  - demo_video
  - _self_

trainer:
  max_steps: 120
  val_check_interval: 60

exp_manager:
  name: demo_reward

model:
  objective: reward
  global_batch_size: 8
  reward:
    eval_dim: [VQ, MQ]
    output_dim: 2
  data:
    data_path: builtin:rated_clips
