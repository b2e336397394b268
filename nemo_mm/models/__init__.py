"""The model families, their encoders, and the pipeline stage that joins them to the decoder."""
