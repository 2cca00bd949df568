"""Videos and images with captions."""
