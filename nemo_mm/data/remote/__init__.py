"""Read files in object stores, through fsspec."""
