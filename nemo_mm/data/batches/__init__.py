"""Which samples a step takes, and how they become micro-batches."""
