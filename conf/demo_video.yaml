# The tiny model learns which of two colours comes first in a drawn clip.
defaults:
  - demo
  - _self_

trainer:
  max_steps: 200
  val_check_interval: 100

exp_manager:
  name: demo_video

model:
  mm_cfg:
    vision_encoder:
      patch_dim: 16
  data:
    data_path: builtin:clips
    num_frames: 4
