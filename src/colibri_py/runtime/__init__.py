"""The typed face of the native module: backends, tensors, and programs recorded from Python."""
