"""The live, read-only web page of `rayward ui`."""
