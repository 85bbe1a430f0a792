"""From text to tokenizer to token files to batches. Knows nothing of the model."""
