"""Look at a dataset before a GPU is booked: `data check` and `data show`."""
