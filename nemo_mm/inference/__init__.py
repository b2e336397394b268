"""Use a trained model in one process: generation and evaluation."""
