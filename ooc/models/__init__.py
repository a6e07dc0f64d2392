"""The fitted model, its file, and scoring other cohorts with it."""
