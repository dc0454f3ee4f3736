"""Several machines as one: each layer's experts are shared out, and one machine runs the rest."""
