"""The mixer contract and the built-in mixers, one to a file. Needs torch alone."""
