"""A columnar, batch-native PyTorch data loader for tables."""
