"""The trainer, and all that surrounds it: the run's folder, callbacks, signals and the ranks."""
