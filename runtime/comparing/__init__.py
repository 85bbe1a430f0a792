"""The parts of compare.py: planning a comparison, training its runs and reading them."""
