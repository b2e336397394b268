# A narrower model learns the drawn shapes from the trained `demo` model that comes with nemo_mm.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 300
  val_check_interval: 150

exp_manager:
  name: demo_distill

model:
  objective: distill
  hidden_size: 48
  ffn_hidden_size: 96
  distill:
    teacher_model_name_or_path: builtin:demo
    beta: 0.0
    lmbda: 0.1
    max_completion_length: 4
  optim:
    lr: 2e-3
