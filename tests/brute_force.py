"""Trees grown by trying every split on the raw rows, as an oracle."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Grower:
    X: np.ndarray
    grad: np.ndarray
    hess: np.ndarray
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    min_gain: float = 0.0
    min_samples_leaf: int = 1
    min_child_weight: float = 1.0

    def value(self, rows):
        grad = self.grad[rows].sum()
        shrunk = np.sign(grad) * max(abs(grad) - self.reg_alpha, 0)
        return -shrunk / (self.hess[rows].sum() + self.reg_lambda)

    def score(self, rows):
        return self.value(rows) ** 2 * (self.hess[rows].sum() + self.reg_lambda)

    def splits(self):
        """Every way to send rows left."""
        for column in self.X.T:
            missing = np.isnan(column)
            for threshold in np.unique(column[~missing]):
                yield (column < threshold) | missing
                yield column < threshold

    def gain(self, rows, left):
        sides = rows & left, rows & ~left
        for side in sides:
            if side.sum() < self.min_samples_leaf or self.hess[side].sum() < self.min_child_weight:
                return 0.0
        return max(sum(map(self.score, sides)) - self.score(rows) - self.min_gain, 0.0)

    def best(self, group):
        """The split with the largest gain over some leaves, and that gain."""
        scored = ((sum(self.gain(rows, left) for rows in group), left) for left in self.splits())
        return max(scored, key=lambda pair: pair[0])

    def split(self, rows, left):
        return [rows & left, rows & ~left] if self.gain(rows, left) > 1e-9 else [rows]

    def grow(self, growth, size):
        """Each row's output from a tree of that depth, or that many leaves if leaf-wise."""
        leaves = [self.hess > 0]
        for _ in range(size - (growth == "leafwise")):
            if growth == "symmetric":
                shared = self.best(leaves)[1]
                leaves = [part for rows in leaves for part in self.split(rows, shared)]
            elif growth == "depthwise":
                leaves = [
                    part for rows in leaves for part in self.split(rows, self.best([rows])[1])
                ]
            else:
                found = [self.best([rows]) for rows in leaves]
                index = np.argmax([gain for gain, _ in found])
                leaves += self.split(leaves.pop(index), found[index][1])
        return sum(rows * self.value(rows) for rows in leaves)
