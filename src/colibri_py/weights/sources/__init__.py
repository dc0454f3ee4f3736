"""One reader for each way that weights are stored."""
