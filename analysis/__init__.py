"""Paired statistics, tables and plots. Knows nothing of torch."""
