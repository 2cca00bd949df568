"""Holds the constants that Pointcept's configs import from this path."""
