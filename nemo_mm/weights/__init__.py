"""Weights by name: drawn at random, read from transformers files, or kept in checkpoints."""
