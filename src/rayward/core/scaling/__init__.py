"""The scaling pipeline: how many workers each group has, and which are removed."""
