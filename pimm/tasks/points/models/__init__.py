"""Point-cloud backbones, heads and losses."""
