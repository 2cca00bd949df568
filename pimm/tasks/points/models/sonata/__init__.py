"""Sonata (arXiv 2503.16429): self-distillation on unlabelled clouds."""
