"""Object detection with DETR."""
