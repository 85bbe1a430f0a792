"""What the commands share: hardware, optimizer, checkpoints, evaluation and metrics."""
