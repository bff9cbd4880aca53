"""Files to records, and records with their tags to files."""
