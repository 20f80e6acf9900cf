"""Handwritten digits in two dimensions: PCA keeps the most variance, and LDA parts the classes best."""

from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastla import PCA, LinearDiscriminantAnalysis, plot

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.4, random_state=0)
pca = PCA(0.95).fit(X)
lda = LinearDiscriminantAnalysis().fit(X, y)
print(f"components for 95% of the variance: {pca.n_components_}")
print(f"accuracy of LDA: {lda.score(X_test, y_test):.3f}")

figure, axes = pyplot.subplots(1, 3, figsize=(14, 4), layout="constrained")
plot.explained_variance(pca, ax=axes[0])
plot.projection(pca.transform(X_test), y_test, ax=axes[1]).set_title("PCA of held-out digits")
plot.projection(lda.transform(X_test), y_test, ax=axes[2]).set_title("LDA of held-out digits")
figure.savefig("digits.png")
