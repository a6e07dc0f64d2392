"""Per-variant annotations, aligned to the variants of a cohort."""
