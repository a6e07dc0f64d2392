# LDpred2-auto with the settings of the bigsnpr tutorial. A genetic map of 1 cM per Mb is assumed.
#   Rscript ldpred2.R build REFERENCE_PREFIX LD_DIRECTORY
#   Rscript ldpred2.R fit LD_DIRECTORY GWAS_SSF_FILE WEIGHTS_FILE CHAIN_COUNT
suppressMessages(library(bigsnpr))
arguments <- commandArgs(trailingOnly = TRUE)

WINDOW_BASE_PAIRS <- 3e6

# The matrix of snp_cor, which is about 20 times slower.
compute_correlations <- function(counts, positions) {
  standardized <- scale(counts) / sqrt(nrow(counts) - 1)
  standardized[is.na(standardized)] <- 0
  first_rows <- findInterval(positions - WINDOW_BASE_PAIRS, positions, left.open = TRUE) + 1L
  column_chunks <- split(seq_along(positions), (seq_along(positions) - 1) %/% 500)
  values <- lapply(column_chunks, function(columns) {
    rows <- first_rows[columns[1]]:max(columns)
    products <- crossprod(standardized[, rows], standardized[, columns])
    products[outer(rows, columns, "<=") & outer(rows, first_rows[columns], ">=")]
  })
  row_counts <- seq_along(positions) - first_rows + 1L
  values <- unlist(values, use.names = FALSE)
  values[cumsum(row_counts)] <- 1
  new(
    "dsCMatrix", i = sequence(row_counts, first_rows - 1L), p = c(0L, cumsum(row_counts)), x = values,
    Dim = rep(length(positions), 2), uplo = "U"
  )
}

build_ld <- function(reference_prefix, ld_directory) {
  reference <- snp_attach(snp_readBed(paste0(reference_prefix, ".bed"), tempfile()))
  variants <- reference$map
  ld_scores <- NULL
  for (chromosome in unique(variants$chromosome)) {
    indices <- which(variants$chromosome == chromosome)
    block <- compute_correlations(reference$genotypes[, indices], variants$physical.pos[indices])
    if (is.null(ld_scores)) {
      ld <- as_SFBM(block, file.path(ld_directory, "ld"), compact = TRUE)
    } else {
      ld$add_columns(block, nrow(ld))
    }
    ld_scores <- c(ld_scores, Matrix::colSums(block^2))
  }
  saveRDS(list(ld = ld, ld_scores = ld_scores, variants = variants), file.path(ld_directory, "ld.rds"))
}

fit_weights <- function(ld_directory, gwas_path, weights_path, chain_count) {
  reference <- readRDS(file.path(ld_directory, "ld.rds"))
  reference$ld$backingfile <- normalizePath(file.path(ld_directory, "ld.sbk"))  # the directory may have been moved
  gwas <- bigreadr::fread2(gwas_path, nThread = 1)
  indices <- match(gwas$rsid, reference$variants$marker.ID)
  effects <- data.frame(beta = gwas$beta, beta_se = gwas$standard_error, n_eff = gwas$n)
  chi2 <- (effects$beta / effects$beta_se)^2
  h2 <- snp_ldsc(reference$ld_scores[indices], length(indices), chi2, effects$n_eff, blocks = NULL)[["h2"]]
  set.seed(1)
  chains <- snp_ldpred2_auto(
    reference$ld, effects, h2_init = max(h2, 0.01), ind.corr = indices, vec_p_init = seq_log(1e-4, 0.2, chain_count),
    allow_jump_sign = FALSE, shrink_corr = 0.95
  )
  ranges <- sapply(chains, function(chain) diff(range(chain$corr_est)))
  converged <- which(ranges >= 0.95 * quantile(ranges, 0.95, na.rm = TRUE))
  if (length(converged) == 0) stop("every chain diverged")
  weights <- rowMeans(sapply(chains[converged], function(chain) chain$beta_est))
  bigreadr::fwrite2(data.frame(ID = gwas$rsid, A1 = gwas$effect_allele, WEIGHT = weights), weights_path, sep = "\t")
}

if (arguments[1] == "build") {
  build_ld(arguments[2], arguments[3])
} else {
  fit_weights(arguments[2], arguments[3], arguments[4], as.integer(arguments[5]))
}
