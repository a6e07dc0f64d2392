"""Match query variants to a cohort's variants."""
