"""Summaries, explanations and support bundles of Ray objects, for the commands and the web page."""
