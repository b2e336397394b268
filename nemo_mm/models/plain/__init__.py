"""The plain route: transformers' own module computes the model, under data parallelism alone."""
