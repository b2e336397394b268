"""Read records, with one file per kind of data source. `find.py` picks the source for a path."""
