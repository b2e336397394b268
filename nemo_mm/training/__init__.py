"""The one loop, and all that surrounds it: the run's folder, checkpoints, signals, reports."""
