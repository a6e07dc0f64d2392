"""Block Lanczos iteration against matrices with known eigenvalues."""

import numpy as np
import pytest

from ooc.stats.pca.lanczos_basis import LanczosBasis

SAMPLE_COUNT = 9000  # three slices of rows
SPECTRA = {
    "spiked": np.r_[1e4, 300, 9, 8, np.linspace(4, 0, SAMPLE_COUNT - 4)],
    "low rank": np.r_[np.geomspace(1000, 1, 11), np.zeros(SAMPLE_COUNT - 11)],
}


@pytest.mark.parametrize("capacity", [32, 200])  # with and without restarts
@pytest.mark.parametrize("name", SPECTRA)
def test_lanczos_basis_stays_orthonormal_and_finds_the_leading_eigenvalues(name, capacity):
    spectrum = SPECTRA[name][:, None]
    basis = LanczosBasis(np.random.default_rng(1).standard_normal((SAMPLE_COUNT, 8)), capacity)
    for _ in range(15):
        basis.add_image(spectrum * basis.block, 0.5)
        eigenvalues, eigenvectors, residuals = basis.compute_ritz_pairs(16)
        vectors = basis.combine_vectors(eigenvectors).astype(float)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(eigenvalues)), atol=2e-5)
        expected_residuals = np.linalg.norm(spectrum / 2 * vectors - vectors * eigenvalues, axis=0)
        np.testing.assert_allclose(residuals, expected_residuals, rtol=1e-4, atol=2e-5 * eigenvalues[0])
        if not basis.append_remainder(1e-5 * eigenvalues[0], eigenvalues, eigenvectors):
            break
    np.testing.assert_allclose(eigenvalues[:4], spectrum[:4, 0] / 2, rtol=1e-4)
