"""Fast paths to the numbers that model.py defines. `--no-fast` turns them all off."""
