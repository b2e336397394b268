"""One file per model family. Each registers itself, and no other module imports it."""
