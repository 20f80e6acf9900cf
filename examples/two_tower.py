"""A two-tower recommender, trained end to end with `fastla.nn` and served by `top_k`.

One network embeds a user's features and another an item's. Each batch of clicks is a classification: a user should
score the clicked item above the other items of the batch. The data is generated, and the users that are served were
never seen in training.
"""

import numpy as np
from scipy.special import softmax

from fastla.linalg import matmul
from fastla.nn import Adam, Linear
from fastla.pairwise import top_k

USERS, NEW_USERS, ITEMS, CLICKS = 5000, 500, 2000, 10
FEATURES, HIDDEN, EMBEDDING = 24, 64, 16
EPOCHS, BATCH, K = 6, 256, 10


class Tower:
    def __init__(self, rng: np.random.Generator) -> None:
        self.hidden = Linear(FEATURES, HIDDEN, activation="gelu", random_state=rng)
        self.output = Linear(HIDDEN, EMBEDDING, random_state=rng)
        self.optimizer = Adam(self.hidden.parameters + self.output.parameters, lr=0.005)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.output(self.hidden(features))

    def learn(self, grad_embeddings: np.ndarray) -> None:
        self.hidden.backward(self.output.backward(grad_embeddings))
        self.optimizer.step(self.hidden.gradients + self.output.gradients)

    def freeze(self) -> None:
        self.hidden.freeze()
        self.output.freeze()


def make_data(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features of users and of items, which show hidden tastes through noise, and the items that each user clicked."""
    tastes = [rng.standard_normal((count, 6)) for count in (USERS + NEW_USERS, ITEMS)]
    tastes[1] /= np.linalg.norm(tastes[1], axis=1, keepdims=True) / 2
    users, items = (
        np.tanh(x @ rng.standard_normal((6, FEATURES)) / 2) + 0.1 * rng.standard_normal((len(x), FEATURES))
        for x in tastes
    )
    liking = 2 * tastes[0] @ tastes[1].T + rng.gumbel(size=(len(users), ITEMS))
    clicks = rng.permuted(np.argpartition(-liking, CLICKS, axis=1)[:, :CLICKS], axis=1)
    return users.astype(np.float32), items.astype(np.float32), clicks


def train(users: np.ndarray, items: np.ndarray, clicks: np.ndarray, rng: np.random.Generator) -> tuple[Tower, Tower]:
    user_tower, item_tower = Tower(rng), Tower(rng)
    # Popular items are more often among the others of a batch; subtracting the log of their count makes up for it.
    log_counts = np.log(np.bincount(clicks.ravel(), minlength=ITEMS).clip(1), dtype=np.float32)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in np.array_split(rng.permutation(clicks.size), clicks.size // BATCH):
            clicked = clicks.ravel()[batch]
            u, v = user_tower(users[batch // CLICKS]), item_tower(items[clicked])
            chances = softmax(matmul(u, v.T) - log_counts[clicked], axis=1)
            losses.append(-np.log(chances.diagonal()).mean())
            grad_scores = (chances - np.eye(len(batch), dtype=np.float32)) / len(batch)
            user_tower.learn(matmul(grad_scores, v))
            item_tower.learn(matmul(grad_scores.T, u))
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    return user_tower, item_tower


def recall(recommended: np.ndarray, wanted: np.ndarray) -> float:
    return float((recommended[:, :, None] == wanted[:, None, :]).any(axis=1).mean())


def main() -> None:
    rng = np.random.default_rng(0)
    users, items, clicks = make_data(rng)
    user_tower, item_tower = train(users[:USERS], items, clicks[:USERS], rng)
    user_tower.freeze()
    item_tower.freeze()

    # Half of a new user's clicks are known, and are not recommended again. The other half are to be found.
    seen, wanted = np.hsplit(clicks[USERS:], 2)
    _, recommended = top_k(user_tower(users[USERS:]), item_tower(items), K, metric="dot", exclude=seen)
    counts = np.bincount(clicks[:USERS].ravel(), minlength=ITEMS)
    _, popular = top_k(np.ones((NEW_USERS, 1)), counts[:, None], K, metric="dot", exclude=seen)
    print(f"recall at {K} of the most popular items: {recall(popular, wanted):.3f}")
    print(f"recall at {K} of the two towers: {recall(recommended, wanted):.3f}")


if __name__ == "__main__":
    main()
