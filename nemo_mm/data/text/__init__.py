"""Conversations become text, and text becomes tokens."""
