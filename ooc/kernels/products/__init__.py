"""Matrix products on packed calls."""
