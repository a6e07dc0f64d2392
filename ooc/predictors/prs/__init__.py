"""Polygenic scores from marginal effects, known variants or published weights."""
