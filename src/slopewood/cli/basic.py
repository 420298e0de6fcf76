"""The commands that work without the `cli` extra."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import slopewood as sw
from slopewood.errors import UsageError

COMMANDS = {
    "demo": "Fit, score and save a model on a real table.",
    "playground": "Open an interactive lecture on boosting.",
    "warmup": "Compile the usual kernels now, as when building an image.",
}


def _demo(output: Path) -> int:
    import numpy as np
    from sklearn.datasets import load_breast_cancer
    from sklearn.metrics import log_loss
    from sklearn.model_selection import train_test_split

    data = load_breast_cancer()
    X, X_test, y, y_test = train_test_split(
        data.data, data.target_names[data.target], stratify=data.target, random_state=0
    )
    print(f"Wisconsin breast cancer: {len(X)} training rows, {X.shape[1]} columns")
    print("Fitting. The first run also compiles the kernels, which takes about 15 s.", flush=True)
    start = time.perf_counter()
    model = sw.BoostClassifier().fit(X, y)
    print(f"Fitted {model.n_estimators_} trees in {time.perf_counter() - start:.1f} s")
    shares = np.tile([np.mean(y == label) for label in model.classes_], (len(y_test), 1))
    print(f"On {len(y_test)} held-out rows:  accuracy  log loss")
    for name, chances in (("class shares", shares), ("slopewood", model.predict_proba(X_test))):
        accuracy = np.mean(model.classes_[chances.argmax(axis=1)] == y_test)
        print(f"  {name:20} {accuracy:8.3f}  {log_loss(y_test, chances):8.3f}")
    model.save(output)
    print(f"Saved {output}; open it with slopewood.load({str(output)!r})")
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be a number from 1 to 65535; got {text!r}")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def run(arguments: Sequence[str], epilog: str | None = None) -> int:
    """Run one of these commands, and return its exit status."""
    parser = _Parser(prog="slopewood", description=sw.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=sw.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help=COMMANDS["demo"])
    demo.add_argument("-o", "--output", type=Path, default=Path("slopewood-demo.slope"))
    playground = commands.add_parser("playground", help=COMMANDS["playground"])
    playground.add_argument("--port", type=_port, default=8000)
    playground.add_argument("--no-browser", action="store_true", help="only print the address")
    playground.add_argument("--edit", action="store_true", help="edit a copy of the lesson's code")
    commands.add_parser("warmup", help=COMMANDS["warmup"])
    args = parser.parse_args(arguments)
    if args.command == "demo":
        return _demo(args.output)
    if args.command == "warmup":
        from slopewood.cli import warmup

        return warmup.run()
    from slopewood.playground.launch import launch

    return launch(args.port, not args.no_browser, args.edit)
