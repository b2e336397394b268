"""The built-in callbacks, one per file: logs, checkpoints, traces and sample generations."""
