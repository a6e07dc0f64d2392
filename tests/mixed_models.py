"""Dense float64 reference implementations of REML and BLUP, independent of ooc."""

import numpy as np
from scipy.optimize import minimize_scalar


def _compute_projector(kinship, fixed, h2):
    """Return the REML projection matrix P, and log|V| + log|X' V^-1 X| with X = `fixed`."""
    inverse = np.linalg.inv(h2 * kinship + (1 - h2) * np.eye(len(kinship)))
    information = fixed.T @ inverse @ fixed
    log_determinant = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
    return inverse - inverse @ fixed @ np.linalg.solve(information, fixed.T @ inverse), log_determinant


def fit_dense_reml(kinship, fixed, y):
    """Return h2 for `kinship` scaled to a mean diagonal of 1, and its delta-method SE from the average information."""
    kinship = kinship / kinship.diagonal().mean()
    degrees_of_freedom = len(y) - fixed.shape[1]

    def compute_deviance(h2):
        projector, log_determinant = _compute_projector(kinship, fixed, h2)
        return degrees_of_freedom * np.log(y @ projector @ y) + log_determinant

    h2 = minimize_scalar(compute_deviance, bounds=(0, 0.999), options={"xatol": 1e-7}).x
    projector = _compute_projector(kinship, fixed, h2)[0]
    total_variance = y @ projector @ y / degrees_of_freedom
    projector /= total_variance
    working_variates = np.column_stack([kinship @ projector @ y, projector @ y])
    gradient = np.array([1 - h2, -h2]) / total_variance
    return h2, np.sqrt(gradient @ np.linalg.solve(working_variates.T @ projector @ working_variates / 2, gradient))


def predict_dense_blup(z, fixed, y, train, penalty):
    """Predict every row from Henderson's equations. `penalty` is the residual variance over that of a weight."""
    design = np.column_stack([fixed, z])
    penalties = np.diag(np.r_[np.zeros(fixed.shape[1]), np.full(z.shape[1], penalty)])
    return design @ np.linalg.solve(design[train].T @ design[train] + penalties, design[train].T @ y[train])


def predict_dense_gblup(z, fixed, y, train, h2=None):
    """Predict every row by GBLUP on the rows `train` of `z` (samples, variants). `h2` defaults to its REML estimate."""
    training_z = z[train]
    h2 = fit_dense_reml(training_z @ training_z.T, fixed[train], y[train])[0] if h2 is None else h2
    return predict_dense_blup(z, fixed, y, train, (training_z**2).sum(axis=1).mean() * (1 - h2) / h2)
