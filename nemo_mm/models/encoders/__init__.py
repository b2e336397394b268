"""The vision and audio encoders, projectors and pooling that families are built from."""
