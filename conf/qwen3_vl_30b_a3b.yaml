# `finetune` on Qwen3-VL 30B-A3B, with at most 1,280 tokens per image and 4,096 per video. Only
# attention gets adapters, since experts take none.
defaults:
  - finetune
  - _self_

exp_manager:
  name: qwen3_vl_30b_a3b

model:
  restore_from_path: Qwen/Qwen3-VL-30B-A3B-Instruct
  data:
    image_max_pixels: 1310720  # 1,280 tokens of 32 x 32 pixels
    video_max_pixels: 262144  # 256 tokens for each two frames
    video_maxlen: 32
