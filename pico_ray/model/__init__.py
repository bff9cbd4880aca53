"""Encoders and heads, in plain torch."""
