"""Mixed-model association tests that leave one chromosome out (LOCO)."""
