"""From a config to a plan: defaults, checks, and the parts that a run is made of."""
