"""Scoring tags against gold labels."""
