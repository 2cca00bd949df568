"""Scores, pictures and the joining over tiles of the objects that a model finds."""
