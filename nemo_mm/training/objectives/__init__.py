"""What each objective does within a step, and the state that it keeps between steps."""
