"""Connects to Ray heads and polls them."""
