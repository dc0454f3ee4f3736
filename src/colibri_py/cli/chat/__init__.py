"""`colibri chat`."""
