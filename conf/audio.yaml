# Llama 3 8B learns from images and audio for one epoch, through both projectors and LoRA.
defaults:
  - llm: llama3_8b
  - vision_encoder: clip_large_336
  - stage: lora
  - _self_

trainer:
  max_steps: null

exp_manager:
  name: audio

model:
  mm_cfg:
    audio_encoder:
      from_pretrained: openai/whisper-small
  optim:
    projector_lr: 2e-4
