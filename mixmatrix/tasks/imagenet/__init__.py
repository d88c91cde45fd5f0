"""Image classification with DeiT."""
