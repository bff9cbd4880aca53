"""Corpora too large for memory: Ray Data does the work on each record, and storage holds what is being sorted."""
