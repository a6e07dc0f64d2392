"""Genotype matrices in text: delimited tables, HapMap, DArT, PLINK .raw and .ped, and BLUPF90."""
