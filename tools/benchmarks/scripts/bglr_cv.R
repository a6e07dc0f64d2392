# Cross-validate a BGLR model, and print each trait's pooled r as `trait<tab>r`.
#
#   Rscript bglr_cv.R rkhs|cv1|cv2 PREFIX TRAIT,... ITERATIONS
#
# PREFIX has .bed, .fam, .pheno.tsv and .folds.tsv. rkhs averages three Gaussian kernels for each trait; cv1 and cv2
# fit Multitrait with unstructured covariances. Kernels are decomposed once, outside the folds, which favours BGLR.
# A third of the iterations are burn-in. predictions.tsv gets the predictions less their training means.

library(BGLR)

arguments <- commandArgs(trailingOnly = TRUE)
model <- arguments[1]
prefix <- arguments[2]
traits <- strsplit(arguments[3], ",")[[1]]
iteration_count <- as.integer(arguments[4])
set.seed(1)

ids <- read.table(paste0(prefix, ".fam"), colClasses = "character")[[2]]
read_by_id <- function(suffix) {
  table <- read.delim(paste0(prefix, suffix), colClasses = c(IID = "character"))
  table[match(ids, table$IID), ]
}
responses <- as.matrix(read_by_id(".pheno.tsv")[traits])
folds <- read_by_id(".folds.tsv")$fold

compute_relationships <- function(path, sample_count) {
  bytes <- as.integer(readBin(path, "raw", file.size(path))[-(1:3)])
  codes <- rbind(bytes %% 4, bytes %/% 4 %% 4, bytes %/% 16 %% 4, bytes %/% 64)
  copies <- matrix(c(2, NA, 1, 0)[codes + 1], nrow = 4 * ceiling(sample_count / 4))[seq_len(sample_count), ]
  frequency <- colMeans(copies, na.rm = TRUE) / 2
  z <- scale(copies, 2 * frequency, sqrt(2 * frequency * (1 - frequency)))[, pmin(frequency, 1 - frequency) >= 0.01]
  z[is.na(z)] <- 0
  tcrossprod(z) / ncol(z)
}
relationships <- compute_relationships(paste0(prefix, ".bed"), length(ids))

if (model == "rkhs") {
  distances <- outer(diag(relationships), diag(relationships), "+") - 2 * relationships
  terms <- lapply(c(0.25, 1, 2.5), function(bandwidth) {
    decomposition <- eigen(exp(-bandwidth * distances / mean(distances)), symmetric = TRUE)
    list(V = decomposition$vectors, d = decomposition$values, model = "RKHS")
  })
} else {
  terms <- list(list(EVD = eigen(relationships, symmetric = TRUE), model = "RKHS"))
}

# Return the predictions (samples, columns) of `training`, which has NA for the held-out values.
predict_values <- function(training) {
  settings <- list(ETA = terms, nIter = iteration_count, burnIn = iteration_count %/% 3, verbose = FALSE)
  if (model == "rkhs") {
    return(matrix(do.call(BGLR, c(list(y = training[, 1]), settings))$yHat))
  }
  capture.output(fit <- do.call(Multitrait, c(list(y = training), settings)))
  predictions <- fit$ETAHat
  if (model == "cv2") { # add the regression of each residual on the other traits' residuals
    precision <- solve(fit$resCov$R)
    residuals <- training - fit$ETAHat
    residuals[is.na(residuals)] <- 0
    predictions <- predictions - residuals %*% sweep(precision, 2, diag(precision), "/")
  }
  predictions
}

predictions <- observations <- responses * NA
for (fold in unique(na.omit(folds))) {
  is_test <- folds %in% fold
  for (targets in if (model == "cv1") list(traits) else traits) {
    training <- responses[, if (model == "rkhs") targets else traits, drop = FALSE]
    training[is_test, targets] <- NA
    means <- rep(colMeans(training[, targets, drop = FALSE], na.rm = TRUE), each = sum(is_test))
    predictions[is_test, targets] <- predict_values(training)[is_test, match(targets, colnames(training))] - means
    observations[is_test, targets] <- responses[is_test, targets] - means
  }
}
write.table(data.frame(IID = ids, predictions), "predictions.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
for (trait in traits) {
  cat(trait, "\t", cor(predictions[, trait], observations[, trait], use = "complete.obs"), "\n", sep = "")
}
