# Yi 34B: fine-tuning, with LLaVA-1.5's figures. Add stage=pretrain or stage=lora for those.
defaults:
  - llm: yi_34b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: yi_34b
