"""What the families share whose tokens and pixels come from transformers' own processor."""
