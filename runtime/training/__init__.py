"""The parts around the training loop: its settings, optimizer, evaluation and summary."""
