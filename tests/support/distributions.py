"""Compares two samples of random draws."""

import numpy as np
from scipy.stats import ks_2samp


def assert_same_distribution(one, other):
    for a, b in zip(np.transpose(one), np.transpose(other), strict=True):
        assert ks_2samp(a, b, method="asymp").pvalue > 0.001
