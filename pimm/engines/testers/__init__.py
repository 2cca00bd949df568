"""The built-in testers. `pimm.engines.test` is their public home."""
