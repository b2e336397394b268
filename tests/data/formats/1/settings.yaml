# The run that wrote these checkpoints. `unbroken.jsonl` has its four steps.
trainer: {accelerator: cpu, max_steps: 4}
exp_manager:
  create_tensorboard_logger: false
  checkpoint_callback_params: {every_n_train_steps: 2, save_top_k: -1}
model:
  num_layers: 2
  hidden_size: 16
  ffn_hidden_size: 24
  num_attention_heads: 4
  num_query_groups: 2
  init_method_std: 0.08
  global_batch_size: 4
  tokenizer: {library: builtin}
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
    llm: {freeze: false}
    vision_encoder:
      {model_type: clip, crop_size: [16, 16], patch_dim: 8, hidden_size: 8, num_layers: 2, num_attention_heads: 2}
  data: {data_path: data.json, num_workers: 0}
  optim:
    lr: 1e-2
    sched: {warmup_steps: 1}
