"""Plumbing that several packages share. Nothing here knows about models or training."""
