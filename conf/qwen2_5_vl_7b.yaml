# `finetune` on Qwen2.5-VL 7B, with at most 1,280 tokens per image and 4,096 per video.
defaults:
  - finetune
  - _self_

exp_manager:
  name: qwen2_5_vl_7b

model:
  restore_from_path: Qwen/Qwen2.5-VL-7B-Instruct
  data:
    image_max_pixels: 1003520  # 1,280 tokens of 28 x 28 pixels
    video_max_pixels: 200704  # 256 tokens for each two frames
    video_maxlen: 32
