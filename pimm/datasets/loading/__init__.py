"""From a dataset to the batches of a step: the order, fetching, the workers and the feeds."""
