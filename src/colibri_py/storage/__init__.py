"""Writing weights as they are held: prepared for the next start, or as a standalone container."""
