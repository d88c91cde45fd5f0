"""Semantic segmentation of point clouds."""
