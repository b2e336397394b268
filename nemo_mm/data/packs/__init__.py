"""Pack samples ahead of training, in the forms that NeVA and LLaMA-Factory use."""
