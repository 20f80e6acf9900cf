"""A recommender for items that nobody has rated yet. Their features stand in for the missing history."""

import numpy as np
from matplotlib import pyplot

from fastla import ALS

USERS, ITEMS, NEW_ITEMS, RATINGS = 1000, 400, 50, 40_000

rng = np.random.default_rng(0)
features = rng.normal(size=(ITEMS, 10))
traits = features @ rng.normal(size=(10, 4)) / 10**0.5 + 0.3 * rng.normal(size=(ITEMS, 4))
tastes = rng.normal(size=(USERS, 4))
users, items = np.divmod(rng.choice(USERS * ITEMS, RATINGS, replace=False), ITEMS)
ratings = 3 + 0.4 * np.vecdot(tastes[users], traits[items]) + 0.3 * rng.normal(size=RATINGS)
pairs, new = np.column_stack([users, items]), items < NEW_ITEMS

figure, axes = pyplot.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
for ax, name, side in zip(axes, ("without features", "with features"), (None, features), strict=True):
    model = ALS(8, random_state=0).fit(pairs[~new], ratings[~new], item_features=side)
    predicted = model.predict(pairs[new])
    print(f"RMSE on new items {name}: {np.sqrt(np.mean((predicted - ratings[new]) ** 2)):.3f}")
    ax.scatter(ratings[new], predicted, s=4, alpha=0.4, linewidths=0)
    ax.axline((3, 3), slope=1, color="k", linewidth=0.8)
    ax.set(title=f"New items, {name}", xlabel="true rating", ylabel="predicted rating")
figure.savefig("cold_start.png")

print("new items for user 0:", *model.recommend(0, n=5, candidates=np.arange(NEW_ITEMS))[0])
print("items for a newcomer:", *model.recommend_for_history([60, 61, 62], [5, 1, 4], n=5)[0])
