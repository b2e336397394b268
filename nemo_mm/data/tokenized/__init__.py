"""Provide TorchRL-style fixed-length tokenised tables and an endless loader, over our store."""
