"""Language modelling with GPT-2."""
