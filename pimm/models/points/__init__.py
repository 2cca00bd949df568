"""Parts for point-cloud models of your own."""
