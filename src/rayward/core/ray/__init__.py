"""Value types for Ray's responses and requests."""
