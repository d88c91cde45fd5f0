"""Synthetic probes of what a mixer can remember."""
