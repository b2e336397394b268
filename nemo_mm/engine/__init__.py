"""All that knows Megatron's runtime. Importing the package itself imports nothing."""
