"""Cross-validate adelie's LASSO with the 20 fits that ooc makes: 10 folds, and a ring of 10 pairs to tune."""

import argparse

import adelie
import numpy as np
import pgenlib
from peer_cv import PeerDataset

PENALTY_COUNT = 50
MIN_PENALTY_RATIO = 0.1  # as a fraction of lambda max
BLOCK_LENGTH = 1000


def read_predictors(prefix: str, dataset: PeerDataset) -> np.ndarray:
    """Return float32 (covariates + variants, samples), standardized, with 0 for a missing call."""
    sample_count, covariate_count = dataset.covariates.shape
    with pgenlib.PgenReader(f"{prefix}.bed".encode(), raw_sample_ct=sample_count) as reader:
        variant_count = reader.get_variant_ct()
        x = np.empty((covariate_count + variant_count, sample_count), np.float32)
        x[:covariate_count] = ((dataset.covariates - dataset.covariates.mean()) / dataset.covariates.std()).T
        for start in range(0, variant_count, BLOCK_LENGTH):
            block = x[covariate_count + start : covariate_count + start + BLOCK_LENGTH]
            reader.read_dosages_range(start, start + len(block), block)
            is_called = block >= 0
            mean = block.mean(1, where=is_called, keepdims=True)
            block[:] = (block - mean) * is_called / np.sqrt(mean * (1 - mean / 2)).clip(min=1e-6)
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    parser.add_argument("trait")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    dataset = PeerDataset(options.prefix, options.trait)
    x = read_predictors(options.prefix, dataset)
    matrix = adelie.matrix.dense(x.T, method="naive", n_threads=options.threads)
    penalty = (np.arange(len(x)) >= dataset.covariates.shape[1]).astype(np.float32)

    def predict_path(*held_out: int) -> np.ndarray:
        """Fit the path without the folds `held_out`, and return its predictions (penalties, samples)."""
        is_training = ~np.isin(dataset.fold, held_out)
        state = adelie.grpnet(
            matrix,
            adelie.glm.gaussian(dataset.y, weights=is_training / is_training.sum(), dtype=np.float32),
            penalty=penalty,
            lmda_path_size=PENALTY_COUNT,
            min_ratio=MIN_PENALTY_RATIO,
            early_exit=False,
            n_threads=options.threads,
            progress_bar=False,
        )
        return state.betas.astype(np.float32) @ x + state.intercepts[:, None]

    errors = {fold: np.zeros(PENALTY_COUNT) for fold in dataset.folds}
    for first, second in zip(dataset.folds, np.roll(dataset.folds, 1), strict=True):
        squared_errors = (predict_path(first, second) - dataset.y) ** 2
        errors[first] += squared_errors[:, dataset.fold == second].sum(1)
        errors[second] += squared_errors[:, dataset.fold == first].sum(1)
    print(
        f"lasso\t{dataset.compute_r({fold: predict_path(fold)[error.argmin()] for fold, error in errors.items()}):.4f}"
    )


if __name__ == "__main__":
    main()
