"""Convert records of many formats to conversations."""
