"""Images, videos and sounds: where they lie, and how they become arrays."""
