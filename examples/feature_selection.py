"""The lasso finds the 6 features that matter among 300, from only 120 rows."""

import numpy as np

from fastla import LassoCV, plot

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 300))
y = X[:, :6] @ [3, -2.5, 2, -1.5, 1.2, -1] + rng.normal(size=120)

model = LassoCV(eps=0.01).fit(X, y)
largest = np.argsort(-np.abs(model.coef_))[:6]
print(f"features kept: {np.count_nonzero(model.coef_)}")  # the best alpha for prediction also keeps small false ones
print(f"true features among the 6 largest: {np.sum(largest < 6)}")

coefficients, _ = plot.regularization_path(model, X, y)
coefficients.figure.savefig("feature_selection.png")
