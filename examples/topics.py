"""NMF recovers the topics of generated documents, each of which mixes a few of them with common words."""

import numpy as np
from matplotlib import pyplot
from sklearn.feature_extraction.text import TfidfVectorizer

from fastla import NMF

THEMES = [
    "orbit planet rocket telescope comet launch moon star",
    "flour oven butter recipe simmer garlic dough salt",
    "goal referee league striker season coach match stadium",
    "chord melody violin tempo choir rhythm piano concert",
]
COMMON = ["the", "and", "with", "of", "new", "very", "day", "people"]

rng = np.random.default_rng(0)
words = np.array([theme.split() for theme in THEMES])
frequency = 1 / np.arange(2, 10)
documents = []
for mixture in rng.dirichlet(np.full(len(THEMES), 0.2), size=600):
    own = words[rng.choice(len(THEMES), 25, p=mixture), rng.choice(8, 25, p=frequency / frequency.sum())]
    documents.append(" ".join([*own, *rng.choice(COMMON, 8)]))

vectorizer = TfidfVectorizer()
model = NMF(len(THEMES), init="nndsvda").fit(vectorizer.fit_transform(documents))

found = set()
figure, axes = pyplot.subplots(1, len(THEMES), figsize=(12, 3), layout="constrained")
for number, (ax, weights) in enumerate(zip(axes, model.components_, strict=True), 1):
    best = np.argsort(weights)[-8:]
    top = vectorizer.get_feature_names_out()[best]
    ax.barh(top, weights[best])
    ax.set(title=f"topic {number}", xlabel="weight")
    found |= {theme for theme in THEMES if set(top[-5:]) <= set(theme.split())}
print(f"themes recovered: {len(found)}")
figure.savefig("topics.png")
