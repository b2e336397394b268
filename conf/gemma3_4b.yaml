# `finetune` on Gemma 3 4B, with 256 tokens per image. Accept its licence on the hub first.
defaults:
  - finetune
  - _self_

exp_manager:
  name: gemma3_4b

model:
  restore_from_path: google/gemma-3-4b-it
  data:
    image_do_pan_and_scan: false  # true adds up to 4 crops, which helps with documents
