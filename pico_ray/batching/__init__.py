"""From records to batches: tokens, the stream, artificial instances and cached states."""
