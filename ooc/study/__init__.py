"""Study files: loading, cohorts, experiments and dry runs."""
