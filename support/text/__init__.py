"""Tokenizers and token files, and reading and splitting a user's text."""
