"""Stored models: checkpoints, pretrained files and exports, and their weights by name."""
