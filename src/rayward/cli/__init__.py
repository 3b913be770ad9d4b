"""The rayward command."""
