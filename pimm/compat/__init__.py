"""Bridges to other libraries. Nothing here is imported unless a config names it."""
