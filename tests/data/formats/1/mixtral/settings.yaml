# A pretrained Mixtral, tuned under EP2. `unbroken.jsonl` has the run's four steps.
trainer: {accelerator: cpu, max_steps: 4}
exp_manager:
  explicit_log_dir: run
  create_tensorboard_logger: false
  checkpoint_callback_params: {every_n_train_steps: 2, save_top_k: -1}
model:
  global_batch_size: 4
  moe_aux_loss_coeff: 0
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
    llm: {from_pretrained: llm, freeze: false}
    vision_encoder:
      {model_type: clip, crop_size: [16, 16], patch_dim: 8, hidden_size: 8, num_layers: 2, num_attention_heads: 2}
  data: {data_path: data.json, num_workers: 0}
  optim:
    lr: 1e-2
    sched: {warmup_steps: 1}
