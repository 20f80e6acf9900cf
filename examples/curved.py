"""Two rings, which no line separates. Kernel PCA pulls them apart, and an RBF SVM draws a curve between them."""

from matplotlib import pyplot
from sklearn.datasets import make_circles

from fastla import SVC, KernelPCA, plot

X, y = make_circles(300, noise=0.1, factor=0.35, random_state=0)
X_test, y_test = make_circles(1000, noise=0.1, factor=0.35, random_state=1)
line, curve = SVC(kernel="linear").fit(X, y), SVC(C=3).fit(X, y)
print(f"accuracy of a line: {line.score(X_test, y_test):.3f}")
print(f"accuracy of the RBF kernel: {curve.score(X_test, y_test):.3f}")

figure, axes = pyplot.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
plot.projection(KernelPCA(2, kernel="rbf", gamma=4).fit_transform(X), y, ax=axes[0]).set_title("Kernel PCA")
plot.svm_boundary(curve, X, y, ax=axes[1]).set_title("SVC")
figure.savefig("curved.png")
