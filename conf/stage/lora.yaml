# @package _global_
# As stage=finetune, but the language model is frozen and gets LoRA adapters.
trainer:
  max_steps: 5190

model:
  global_batch_size: 128
  parallel_layout: auto
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
  peft:
    peft_scheme: lora
    lora_tuning:
      adapter_dim: 128
      target_modules: [all]
  data:
    image_aspect_ratio: pad
  optim:
    lr: 2e-4
    sched:
      warmup_steps: 150
      min_lr: 2e-7
