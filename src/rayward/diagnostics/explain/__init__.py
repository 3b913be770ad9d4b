"""Explains the state of one object, for `rayward explain` and the web page."""
