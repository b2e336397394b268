# `finetune` on InternVL3 8B. An image has at most 6 tiles and a thumbnail, or 1,792 tokens.
defaults:
  - finetune
  - _self_

exp_manager:
  name: internvl3_8b

model:
  restore_from_path: OpenGVLab/InternVL3-8B-hf
  data:
    max_patches: 6
    num_frames: 8
