"""Corpora too large for memory, processed with Ray Data."""
