"""From public sources and records to corpora, tokens and words."""
