"""Hooks that score answers and report on packing."""
