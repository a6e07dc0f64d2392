"""The figures of a report, and GWAS plots."""
