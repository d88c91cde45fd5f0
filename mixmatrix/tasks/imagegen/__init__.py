"""Class-conditional image generation with DiT."""
