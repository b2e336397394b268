# Fine-tune any model of transformers with LoRA, using its own processor and chat template. Give it
# model.restore_from_path and model.data.data_path.
trainer:
  max_steps: null
  max_epochs: 1

exp_manager:
  name: finetune

model:
  global_batch_size: 16
  encoder_seq_length: 8192
  parallel_layout: auto
  peft:
    peft_scheme: lora
    lora_tuning:
      target_modules: [all]
  data:
    do_image_splitting: auto
  optim:
    lr: 1e-4
    sched:
      warmup_ratio: 0.03
      min_lr: 1e-5
