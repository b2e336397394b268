# LoRA on the published SmolVLM-256M, with its own chat template. It runs on a CPU.
exp_manager:
  name: smolvlm_lora

model:
  restore_from_path: HuggingFaceTB/SmolVLM-256M-Instruct
  global_batch_size: 8
  encoder_seq_length: 2048
  micro_batch_tokens: 1024
  peft:
    peft_scheme: lora
    lora_tuning:
      adapter_dim: 8
      target_modules: [all]
  optim:
    lr: 1e-4
    sched:
      warmup_ratio: 0.03
      min_lr: 1e-5
