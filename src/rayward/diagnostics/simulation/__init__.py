"""`rayward simulate`: finds its inputs, runs each variant, and renders the results."""
