# Mixtral: fine-tuning, with LLaVA-1.5's figures. Add stage=pretrain or stage=lora for those.
defaults:
  - llm: mixtral_8x7b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: mixtral_8x7b
