defaults: [settings, _self_]
exp_manager: {explicit_log_dir: lora}
model:
  peft:
    peft_scheme: lora
    lora_tuning: {adapter_dim: 2, target_modules: [all]}
