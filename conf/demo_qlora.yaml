# The tiny model learns its shapes through LoRA, on a language model that is frozen in 4 bits.
# It needs the `bitsandbytes` extra.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 200
  val_check_interval: 100

exp_manager:
  name: demo_qlora

model:
  # The output layer stays as it is drawn, so its rows must be long enough for confident answers.
  init_method_std: 0.2
  peft:
    peft_scheme: lora
    quantization_bit: 4
    lora_tuning:
      adapter_dim: 16
      target_modules: [all]
  optim:
    lr: 5e-3
    projector_lr: 1e-3
    encoder_lr: 1e-3
