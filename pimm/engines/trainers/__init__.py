"""Variants of the default trainer."""
