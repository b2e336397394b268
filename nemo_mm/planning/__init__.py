"""Memory and work of a job under each layout, from shapes alone."""
