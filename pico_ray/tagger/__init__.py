"""The trained tagger: its folder, where it is shared, and tagging files with it."""
