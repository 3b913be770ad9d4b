"""Reconcilers: each builds a snapshot from the cache, gets a plan from `core`, and executes it."""
