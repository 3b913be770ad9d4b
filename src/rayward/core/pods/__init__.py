"""Rules that apply to head and worker pods alike."""
