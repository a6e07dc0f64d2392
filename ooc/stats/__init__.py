"""QC, LD, PCA, relatedness, GWAS and REML."""
