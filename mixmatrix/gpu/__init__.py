"""`make gpu`: all that should be tried on a new GPU, with one report. docs/gpu.md describes its parts."""
