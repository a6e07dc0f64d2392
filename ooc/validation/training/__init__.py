"""Training and tuning models in every training set."""
