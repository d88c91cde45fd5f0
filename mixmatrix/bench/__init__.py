"""Time and memory against sequence length."""
