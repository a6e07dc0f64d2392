"""The orthonormal basis of block Lanczos iteration. All work on its long axis runs on the driver's threads."""

import numpy as np
import scipy.linalg

from ooc.engine.driver_threads import compute_cross_product, map_row_slices, multiply_tall, sum_row_slices

_MAX_ERROR_AMPLIFICATION = 30  # by the normalization of a block. Beyond it, the block is orthogonalized once more


def _compute_orthonormalizing_map(gram: np.ndarray, min_norm: float) -> np.ndarray:
    """Return M such that X M is orthonormal, given `gram` = X'X. It omits directions of norm below `min_norm`."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_retained = eigenvalues > max(min_norm**2, 1e-13 * eigenvalues.max(initial=0))
    return eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])


class LanczosBasis:
    """An orthonormal float32 basis B of a block Krylov space of a symmetric matrix K, with the projection B'KB.

    Calls of `add_image` and `append_remainder` alternate. Each such step reads the whole basis twice.
    """

    block: (
        np.ndarray
    )  # float32 (samples, width): the newest vectors; after `add_image`, the part of K `block` outside B

    def __init__(self, start_vectors: np.ndarray, capacity: int) -> None:
        """Start from the span of `start_vectors` (samples, width), with memory for `capacity` vectors."""
        # One vector per row, so that unused rows are never paged in.
        self._vectors = np.empty((capacity, len(start_vectors)), np.float32)
        self._projection = np.zeros((capacity, capacity))
        self._size = 0
        self._coupled_start = 0  # in exact arithmetic, K `block` is orthogonal to the vectors before this index
        self.block = start_vectors
        self._gram = compute_cross_product(start_vectors, start_vectors)  # of the block that is to be appended
        self._transform_block(_compute_orthonormalizing_map(self._gram, 0))
        self._store_block()

    def _transform_block(self, matrix: np.ndarray) -> None:
        """Replace `block` by `block` @ `matrix`, which is computed in float64."""
        out = np.empty((len(self.block), matrix.shape[1]), np.float32)
        map_row_slices(lambda rows: np.copyto(out[rows], self.block[rows] @ matrix), out)
        self.block = out

    def _store_block(self) -> None:
        self._block_slice = slice(self._size, self._size + self.block.shape[1])
        self._size = self._block_slice.stop
        stored_block = self._vectors[self._block_slice].T
        map_row_slices(lambda rows: np.copyto(stored_block[rows], self.block[rows]), self.block)

    def _subtract_from_block(self, coefficients: np.ndarray) -> None:
        """Subtract B `coefficients` from `block`, and update its Gram matrix."""

        def subtract_rows(rows: slice) -> np.ndarray:
            self.block[rows] -= self._vectors[: self._size, rows].T @ coefficients
            remainder = self.block[rows].astype(float)
            return np.dot(remainder.T, remainder)  # `@` would hold the GIL for so small a result

        self._gram = sum_row_slices(subtract_rows, self.block)

    def add_image(self, product: np.ndarray, scale: float) -> None:
        """Extend the projection, given K `block` = `scale` * `product`, and replace `block` by the part outside B."""
        coupled_slice = slice(self._coupled_start, self._size)
        image = np.empty_like(self.block)

        def project_on_coupled_vectors(rows: slice) -> np.ndarray:
            np.multiply(product[rows], scale, out=image[rows])
            return self._vectors[coupled_slice, rows] @ image[rows]

        def project_rounding_errors(rows: slice) -> np.ndarray:
            image[rows] -= self._vectors[coupled_slice, rows].T @ coupled_overlap
            return self._vectors[: self._size, rows] @ image[rows]

        coupled_overlap = sum_row_slices(project_on_coupled_vectors, self.block)
        overlap = sum_row_slices(project_rounding_errors, self.block)
        self.block = image
        self._subtract_from_block(overlap)
        overlap[coupled_slice] += coupled_overlap
        self._projection[: self._size, self._block_slice] = overlap
        self._projection[self._block_slice, : self._size] = overlap.T

    def compute_ritz_pairs(self, max_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return up to `max_count` leading eigenvalues of B'KB, their eigenvectors, and their residual norms in K."""
        eigenvalues, eigenvectors = scipy.linalg.eigh(
            self._projection[: self._size, : self._size],
            subset_by_index=[max(0, self._size - max_count), self._size - 1],
        )
        eigenvectors = eigenvectors[:, ::-1]
        block_coefficients = eigenvectors[self._block_slice]
        squared_residuals = (block_coefficients * (self._gram @ block_coefficients)).sum(axis=0)
        return eigenvalues[::-1], eigenvectors, np.sqrt(squared_residuals.clip(0))

    def append_remainder(self, min_norm: float, eigenvalues: np.ndarray, eigenvectors: np.ndarray) -> bool:
        """Append the directions of `block` whose norm exceeds `min_norm`, and return whether there are any.

        A full basis is first reduced to the Ritz pairs `eigenvalues` and `eigenvectors`.
        """
        orthonormalizing_map = _compute_orthonormalizing_map(self._gram, min_norm)
        self._transform_block(orthonormalizing_map)
        mean_column_norm = np.sqrt(self._gram.diagonal().mean())
        if mean_column_norm * np.linalg.norm(orthonormalizing_map, axis=0).max(initial=0) > _MAX_ERROR_AMPLIFICATION:
            self._subtract_from_block(compute_cross_product(self._vectors[: self._size].T, self.block))
            self._transform_block(_compute_orthonormalizing_map(self._gram, 0.5))
        if not self.block.shape[1]:
            return False
        self._coupled_start = self._block_slice.start
        if self._size + self.block.shape[1] > len(self._vectors):
            self._restart(eigenvalues, eigenvectors.astype(np.float32))
        self._store_block()
        return True

    def _restart(self, eigenvalues: np.ndarray, eigenvectors: np.ndarray) -> None:
        def rotate_rows(rows: slice) -> None:
            self._vectors[: len(eigenvalues), rows] = eigenvectors.T @ self._vectors[: self._size, rows]

        map_row_slices(rotate_rows, self.block)
        self._size = len(eigenvalues)
        self._coupled_start = 0
        self._projection[: self._size, : self._size] = np.diag(eigenvalues)

    def combine_vectors(self, coefficients: np.ndarray) -> np.ndarray:
        """Return B `coefficients` as float32 (samples, k)."""
        return multiply_tall(self._vectors[: self._size].T, coefficients.astype(np.float32))
