# Join the pretrained SigLIP base (frozen) and SmolLM2-135M (trained). It runs on a CPU. Give it
# model.data.data_path and model.data.image_folder.
defaults:
  - llm: smollm2_135m
  - vision_encoder: siglip_base_224
  - _self_

exp_manager:
  name: smol
  checkpoint_callback_params:
    save_top_k: 1

model:
  global_batch_size: 8
  micro_batch_size: 1
  encoder_seq_length: 2048
  micro_batch_tokens: 640
  mm_cfg:
    mm_mlp_adapter_type: mlp2x_gelu
    llm:
      freeze: false
  optim:
    lr: 1e-4
    sched:
      warmup_ratio: 0.03
      min_lr: 1e-5
