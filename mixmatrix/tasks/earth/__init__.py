"""Crop segmentation of satellite image time series with TSViT."""
