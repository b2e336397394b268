"""What a run tells: on the console, in `metrics.jsonl`, and to trackers."""
