"""Holds a reply to a schema, a pattern or a grammar. Only `enforcer` loads without llguidance."""
