"""Checkpoints, from which an interrupted job resumes."""
