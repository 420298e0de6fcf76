"""`slopewood demo`."""

import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import slopewood as sw


def run(output: Path) -> None:
    """Fit, score and save a model of a table that ships with scikit-learn."""
    data = load_breast_cancer()
    X, X_test, y, y_test = train_test_split(
        data.data, data.target_names[data.target], stratify=data.target, random_state=0
    )
    print(f"Wisconsin breast cancer: {len(X)} training rows, {X.shape[1]} columns")
    print("Fitting.", flush=True)
    start = time.perf_counter()
    model = sw.BoostClassifier().fit(X, y)
    print(f"Fitted {model.n_estimators_} trees in {time.perf_counter() - start:.1f} s")
    shares = np.tile([np.mean(y == label) for label in model.classes_], (len(y_test), 1))
    print(f"On {len(y_test)} held-out rows:  accuracy  log loss")
    for name, proba in (("baseline", shares), ("slopewood", model.predict_proba(X_test))):
        accuracy = np.mean(model.classes_[proba.argmax(axis=1)] == y_test)
        print(f"  {name:20} {accuracy:8.3f}  {log_loss(y_test, proba):8.3f}")
    model.save(output)
    print(f"Saved {output}; open it with slopewood.load({str(output)!r})")
