# Fine-tune Yi 34B with a vision encoder, with LLaVA-1.5's hyperparameters. Add stage=pretrain to
# train only the projector, or stage=lora for LoRA.
defaults:
  - llm: yi_34b
  - vision_encoder: clip_large_336
  - stage: finetune
  - _self_

exp_manager:
  name: yi_34b
