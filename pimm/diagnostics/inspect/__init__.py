"""`pimm inspect`: rebuilds the samples of a step, and lays them out on a page."""
