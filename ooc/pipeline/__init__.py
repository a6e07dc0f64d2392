"""The stages that commands share: job context, cohort preparation, training and output files."""
