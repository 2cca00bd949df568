"""Helpers for configs that train on point-cloud files."""
