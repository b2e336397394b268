"""The layer that drives Megatron's runtime. Importing the package itself imports nothing."""
