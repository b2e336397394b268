"""Reward functions and reward models, which score the completions that a run samples."""
