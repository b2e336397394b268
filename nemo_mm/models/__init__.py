"""The tower, the projector and the decoder, and the pipeline stage that assembles them."""
