"""Testers of point-cloud models."""
