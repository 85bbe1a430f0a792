"""Faster ways to compute what model.py defines. Each steps aside where it would not."""
