"""Pieces that every layer uses: registries, seeding, ranks, timing, optimizers and schedulers."""
