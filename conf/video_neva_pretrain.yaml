# Video NeVA's first stage: train only the projector, on four frames per clip.
defaults:
  - llm: llama2_7b
  - vision_encoder: clip_large_336
  - stage: pretrain
  - _self_

exp_manager:
  name: video_neva_pretrain

model:
  global_batch_size: 64
  data:
    conv_template: llama_2
    num_frames: 4
