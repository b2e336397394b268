"""Records of many layouts become conversations."""
