"""`colibri run --batch`: a file of requests in, and a file of answers out."""
