"""Catches the attention calls that other code makes."""
