"""A multilayer perceptron on handwritten digits: its learning curve, and the digits that it gets wrong."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastla import MLPClassifier

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X.astype(np.float32) / 16, y, random_state=0)
model = MLPClassifier((128,), learning_rate_init=0.005, random_state=0).fit(X, y)
predicted = model.predict(X_test)
print(f"accuracy: {np.mean(predicted == y_test):.3f}")

figure = pyplot.figure(figsize=(10, 3.5), layout="constrained")
left, right = figure.subfigures(1, 2)
curve = left.subplots()
curve.semilogy(np.arange(1, model.n_iter_ + 1), model.loss_curve_)
curve.set(xlabel="epoch", ylabel="training loss")
for place, row in enumerate(np.flatnonzero(predicted != y_test)[:8], 1):
    ax = right.add_subplot(2, 4, place, xticks=[], yticks=[], title=f"{y_test[row]} read as {predicted[row]}")
    ax.imshow(X_test[row].reshape(8, 8), cmap="gray_r")
figure.savefig("perceptron.png")
