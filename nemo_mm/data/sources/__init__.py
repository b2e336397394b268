"""One file per kind of data source. `find.py` asks each whether a path is its own."""
