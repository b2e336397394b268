"""Reward functions with TRL's signature: the built-in ones, and how any is found and called."""
