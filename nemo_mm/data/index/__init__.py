"""Keep an on-disk index, so that every dataset is tokenised once and then only memory-mapped."""
