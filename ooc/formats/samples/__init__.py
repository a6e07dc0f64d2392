"""Tables and lists of samples, joined to a cohort."""
