"""Downloading the public data."""
