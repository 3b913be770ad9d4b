"""Runs the decisions of `core` on in-memory objects, in virtual time."""
