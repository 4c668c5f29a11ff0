"""Starts workers on this host, watches them, and says why they failed. Importing it does not load torch."""
