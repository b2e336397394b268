"""Answer records whose right answers are known, and score the answers."""
