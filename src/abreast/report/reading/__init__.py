"""Reads runs' folders, which may be live, huge or damaged."""
