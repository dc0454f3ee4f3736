"""What `bench`, `plan`, `convert` and `verify` compute."""
