"""Hooks that score and draw denoising models."""
