"""Point-cloud datasets: folders of arrays, users' own files, and the public benchmarks."""
