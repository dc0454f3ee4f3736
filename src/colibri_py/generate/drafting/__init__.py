"""Guessing a reply's next tokens, so that one pass can check several."""
