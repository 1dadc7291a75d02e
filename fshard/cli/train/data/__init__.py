"""From the files that `--data` names to batches of tokens."""
