"""The linear mixed model: its iterative solver and REML."""
