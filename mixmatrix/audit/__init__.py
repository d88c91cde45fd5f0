"""Whether a trained PLGA model may decode from its caches."""
