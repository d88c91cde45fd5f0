"""Use a trained run: load it, score it again, and export it."""
