"""What is trained for: pure functions of log-probabilities."""
