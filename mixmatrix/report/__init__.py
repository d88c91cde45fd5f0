"""The comparison, read from the store."""
