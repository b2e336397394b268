"""One real training step at full size, on the `meta` device, as rank 0 of many. It needs no GPU."""
