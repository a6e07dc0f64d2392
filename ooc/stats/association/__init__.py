"""Single-variant association tests."""
