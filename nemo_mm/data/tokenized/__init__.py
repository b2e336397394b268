"""Fixed-length tokenised tables and an endless loader, in the manner of TorchRL, over our store."""
