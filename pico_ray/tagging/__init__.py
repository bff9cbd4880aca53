"""Trained taggers: their folder, tagging and evaluation."""
