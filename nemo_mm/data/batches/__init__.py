"""Choose the samples of a step, and pack them into micro-batches."""
