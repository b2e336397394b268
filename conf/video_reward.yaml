# A video reward model for a table of rated pairs, with VideoAlign's loss, tokens and LoRA.
# Give it a trained vision-language model in model.restore_from_path.
defaults:
  - llm: llama3_8b
  - vision_encoder: clip_large_336
  - stage: lora
  - _self_

trainer:
  max_steps: null
  max_epochs: 3

exp_manager:
  name: video_reward

model:
  objective: reward
  global_batch_size: 32
  encoder_seq_length: 8192
  mm_cfg:
    mm_mlp_adapter_type: null
  reward:
    eval_dim: [VQ, MQ, TA]
    output_dim: 3
    use_special_tokens: true
    prompt_template_type: detailed_special
  data:
    num_frames: 8
    val_rate: 0.02
  optim:
    lr: 2e-5
