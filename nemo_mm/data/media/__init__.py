"""Find images, videos and audio clips, and decode them into arrays."""
