"""Beside the core: what a run shows and prints, --size and --minutes, --explain, and comparing."""
