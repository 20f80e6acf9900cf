"""Fit adelie's lasso path on request. This file runs in adelie's own environment, without fastla."""

import pickle
import sys

import adelie
import numpy as np

X, y, alphas = (np.array(values, order="F") for values in pickle.load(sys.stdin.buffer))
options = {"intercept": False, "early_exit": False, "progress_bar": False, "n_threads": int(sys.argv[1])}
while True:
    betas = adelie.grpnet(X, adelie.glm.gaussian(y), lmda_path=alphas, **options).betas
    pickle.dump((betas.data, betas.indices, betas.indptr), sys.stdout.buffer)
    sys.stdout.flush()
    try:
        pickle.load(sys.stdin.buffer)
    except EOFError:
        break
