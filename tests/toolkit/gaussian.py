"""Linear regression short of its optimum, where the posterior is Gaussian and all is known."""

import numpy as np
from problems import regression, squared_error

OPTIMUM, (X, Y) = regression()
START, GAMMA = OPTIMUM + np.float32([0.3, -0.2, 0.2, 0.3]), 10.0
NBETA, HESSIAN, PROBES = 256 / np.log(256), X.T @ X / 256, (X[:6], Y[:6])
FIRST_TWO, EVERY = np.arange(4) < 2, np.ones(4, bool)


def probes(w):
    return squared_error(w, PROBES)


def mean_loss(w):
    return squared_error(w, (X, Y)).mean()


def posterior(moving, start=START, gamma=GAMMA):
    """Its mean, which is the mode, and its covariance."""
    covariance, block = np.zeros((4, 4)), np.ix_(moving, moving)
    covariance[block] = np.linalg.inv((NBETA * HESSIAN + gamma * np.eye(4))[block])
    return start - covariance @ (NBETA * HESSIAN @ (start - OPTIMUM)), covariance


def llc(moving, gamma=GAMMA):
    return NBETA * np.trace(HESSIAN @ posterior(moving, gamma=gamma)[1]) / 2


def drop(gamma=GAMMA):
    return NBETA * (mean_loss(START) - mean_loss(posterior(EVERY, gamma=gamma)[0]))


def influence():
    mode, covariance = posterior(EVERY)
    kernel, residuals = X[:6] @ covariance @ X[:6].T, X[:6] @ mode - Y[:6]
    return -(np.outer(residuals, residuals) * kernel + kernel**2 / 2)


def susceptibility(moving, from_start=False, rows=slice(6)):
    x, y = X[rows], Y[rows]
    bends = HESSIAN - x[:, :, None] * x[:, None]

    def mean_gap(mode, covariance):
        gap = mean_loss(mode) - squared_error(mode, (x, y))
        return gap + np.einsum("xij,ji->x", bends, covariance) / 2

    mode, covariance = posterior(moving)
    slope = HESSIAN @ (mode - OPTIMUM)
    slopes = slope - (x @ mode - y)[:, None] * x
    spread = covariance @ HESSIAN @ covariance
    joint = slopes @ covariance @ slope + np.einsum("xij,ji->x", bends, spread) / 2
    rise = llc(moving) / NBETA + from_start * (mean_loss(mode) - mean_loss(START))
    return joint + rise * (mean_gap(mode, covariance) - mean_gap(*posterior(EVERY)))
