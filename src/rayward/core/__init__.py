"""Decisions, as pure functions of a snapshot, the settings and the time."""
