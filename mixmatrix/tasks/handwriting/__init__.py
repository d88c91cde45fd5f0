"""Handwritten text recognition with HTR-VT."""
