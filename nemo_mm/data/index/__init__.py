"""The on-disk index: every dataset is tokenised once, and then only mapped."""
