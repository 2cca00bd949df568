"""Denoising models, their noise schedules and their samplers."""
