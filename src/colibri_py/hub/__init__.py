"""From what a user calls a model to a folder, downloading it if need be."""
