"""What a run keeps on disk: its folder, record, log and checkpoints."""
