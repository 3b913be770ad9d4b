"""Typed resources, quantities, validation and CRD generation. No I/O, clock or randomness."""
