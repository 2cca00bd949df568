"""Small datasets that need no download, for the shipped configs and for trying things out."""
