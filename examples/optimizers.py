"""A bowl that is 100 times as curved across as along. Gradient descent crawls along it; momentum and Adam do not."""

import numpy as np
from matplotlib import pyplot

from fastla.nn import SGD, Adam

CURVATURE, STEPS = np.array([1.0, 100.0]), 150
OPTIMIZERS = {
    "gradient descent": lambda x: SGD([x], lr=0.018),  # it diverges above 2 / 100
    "momentum": lambda x: SGD([x], lr=0.012, momentum=0.8),
    "Adam": lambda x: Adam([x], lr=0.3),
}


def loss(points: np.ndarray) -> np.ndarray:
    return points**2 @ CURVATURE / 2


figure, (bowl, curves) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
grid = np.meshgrid(np.linspace(-11, 3, 200), np.linspace(-1.5, 1.5, 200))
bowl.contour(*grid, loss(np.stack(grid, axis=-1)), np.geomspace(0.1, 150, 9), colors="0.8", linewidths=0.7)
for name, make in OPTIMIZERS.items():
    x = np.array([-10.0, 1.0])
    optimizer, path = make(x), [x.copy()]
    for _ in range(STEPS):
        optimizer.step([CURVATURE * x])
        path.append(x.copy())
    bowl.plot(*np.transpose(path), ".-", markersize=3, linewidth=0.8)
    curves.semilogy(loss(np.array(path)), label=name)
    print(f"loss of {name}: {loss(x):.2e}")
bowl.set(xlabel="flat direction", ylabel="steep direction")
curves.set(xlabel="step", ylabel="loss")
curves.legend()
figure.savefig("optimizers.png")
