"""Paired statistics, tables and plots. Knows nothing of torch."""

import legacy  # noqa: F401 (It finds the modules that have moved out of this package.)
