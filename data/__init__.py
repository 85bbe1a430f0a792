"""From text to tokenizer to token files to batches. Knows nothing of the model."""

import legacy  # noqa: F401 (It finds the modules that have moved out of this package.)
