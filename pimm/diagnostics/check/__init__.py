"""`pimm check`: a few steps of a config, three times over, in a folder that is thrown away."""
