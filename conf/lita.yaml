# Llama 3 8B learns when events happen in a video, with LITA's published hyperparameters. Answers
# hold time tokens, <t0> to <t99>.
defaults:
  - llm: llama3_8b
  - vision_encoder: siglip_so400m_384
  - stage: finetune
  - _self_

trainer:
  max_steps: 262

exp_manager:
  name: lita

model:
  mm_cfg:
    mm_mlp_adapter_type: mlp_downsample
    llm:
      model_type: vita
    use_lita: true
    lita:
      lita_video_arch: temporal_all_resolution
      visual_token_format: im_vid_start_end
      sample_frames: 4
  data:
    conv_template: llama_3
    num_frames: 128
  optim:
    sched:
      warmup_steps: 8
