"""Chat formats that come as Jinja templates."""
