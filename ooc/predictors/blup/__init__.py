"""Best linear unbiased prediction."""
