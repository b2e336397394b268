"""Render conversations as text, and tokenise the text."""
