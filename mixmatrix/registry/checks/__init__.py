"""Test a mixer against what it claims."""
