"""Estimates against known answers."""
