# LLaVA-1.5 7B: LoRA on a base in 4 bits, for one GPU of 12 GB. It needs the `bitsandbytes` extra.
defaults:
  - llava_7b_lora
  - _self_

exp_manager:
  name: llava_7b_qlora

model:
  micro_batch_tokens: 4096
  activations_checkpoint_granularity: full
  peft:
    quantization_bit: 4
    lora_tuning:
      adapter_dim: 16
