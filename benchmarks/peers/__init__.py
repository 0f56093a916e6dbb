"""tabload against other loaders: `python -m benchmarks.peers --help`."""
