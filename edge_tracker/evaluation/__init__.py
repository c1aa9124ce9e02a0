"""Scoring a tracker on labelled sequences."""
