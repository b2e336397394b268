# @package _global_
# A Llama-style decoder with random weights, and the built-in tokenizer.
model:
  num_layers: 4
  hidden_size: 64
  ffn_hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2
  init_method_std: 0.08
  tokenizer:
    library: builtin
