"""Text and image+text samples, from raw to the batches that a model takes."""
