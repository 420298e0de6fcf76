"""Time and memory of the default fit as a column of text grows: python benchmarks/text.py [ROWS...]

Each size runs in its own process, on one thread. The documents are 60 words drawn from a Zipf
distribution, and the label follows a tenth of the vocabulary.
"""

import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import slopewood as sw

N_WORDS, VOCABULARY, N_TEST = 60, 30_000, 5000


def documents(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(VOCABULARY)]
    effects = rng.normal(size=VOCABULARY) * (rng.random(VOCABULARY) < 0.1)
    shares = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    texts, signal = [], []
    for _ in range(n_rows):
        drawn = np.searchsorted(shares, rng.random(N_WORDS) * shares[-1])
        texts.append(" ".join(words[word] for word in drawn))
        signal.append(effects[np.unique(drawn)].sum())
    return pd.DataFrame({"text": texts}), signal + rng.logistic(size=n_rows) > np.median(signal)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(n_rows: int) -> None:
    X, y = documents(n_rows + N_TEST)
    sw.BoostClassifier(n_jobs=1).fit(X[:2000], y[:2000]).predict(X[:2000])  # loads the kernels
    before, start = peak_megabytes(), time.process_time()
    model = sw.BoostClassifier(n_jobs=1).fit(X[:n_rows], y[:n_rows])
    fitted = time.process_time()
    auc = roc_auc_score(y[n_rows:], model.predict_proba(X[n_rows:])[:, 1])
    print(
        f"{n_rows:>9,} documents, {X['text'][:n_rows].str.len().sum() / 1e6:5.0f} MB: "
        f"fit {fitted - start:5.1f} s, {peak_megabytes() - before:5.0f} MB more; "
        f"predict {(time.process_time() - fitted) / N_TEST * 1e6:4.0f} µs a row; AUC {auc:.3f}"
    )


if __name__ == "__main__":
    sizes = sys.argv[1:] or ["50000", "100000", "200000"]
    if len(sizes) == 1:
        measure(int(sizes[0]))
    else:
        for size in sizes:
            subprocess.run([sys.executable, __file__, size], check=True)
