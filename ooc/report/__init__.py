"""Figures and the HTML page, made from result tables alone."""
