"""Looks at runs from outside, by their folders alone: lists them, and writes pages about them. Never loads torch."""
