"""The manual's examples run, its links lead somewhere, and its reference is current."""

import doctest
import importlib
import re
import runpy
import warnings
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import slopewood as sw

ROOT, PACKAGE = Path(__file__).parent.parent, Path(sw.__file__).parent
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
UNRUN_EXAMPLE = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)  # these cannot run here
PYTHON_FENCE = re.compile(r"(```|~~~) *py", re.IGNORECASE)
ESTIMATORS = [kind for name in sw.__all__ if hasattr(kind := getattr(sw, name), "fit")]


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [name for name in PAGES if PYTHON_FENCE.search(read(PAGES[name]))])
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    namespace = {}
    text = read(PAGES[name])
    examples, unrun = EXAMPLE.findall(text), UNRUN_EXAMPLE.findall(text)
    # An indented or misspelt fence would otherwise hide its example from this test.
    assert len(examples) + len(unrun) == len(PYTHON_FENCE.findall(text))
    for example in unrun:
        compile(example, name, "exec")
    with warnings.catch_warnings():
        # An example must not teach a setting that is ignored, or code that is about to break.
        warnings.filterwarnings("error", ".* has no effect")
        warnings.filterwarnings("error", category=FutureWarning)
        for example in examples:
            exec(compile(example, name, "exec"), namespace)
            plt.close("all")


@pytest.mark.skipif(not find_spec("mlforecast"), reason="it needs pandas 2; .ci/run adds it last")
def test_the_example_with_mlforecast_runs():
    text, namespace = read(PAGES["forecasting.md"]), {}
    for example in EXAMPLE.findall(text)[:1] + UNRUN_EXAMPLE.findall(text):
        exec(example, namespace)
    assert len(namespace["next_week"]) == 5 * 7


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(PACKAGE.rglob("*.py"))
        if ">>> " in read(path)
    ],
)
def test_a_docstrings_examples_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    n_failed, n_tried = doctest.testmod(importlib.import_module(module))
    assert n_failed == 0 < n_tried


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_file_and_a_heading(name):
    for target, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read(PAGES[name])):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", read(path), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert read(PAGES[name]) == text


def test_the_reference_has_every_public_name():
    text = read(PAGES["reference.md"]) + read(PAGES["parameters.md"])
    names = [*sw.__all__, *sw.plot.__all__]
    for kind in ESTIMATORS:
        names += kind().get_params()
        names += [name for name in dir(kind) if name.startswith(("predict", "staged"))]
    assert [name for name in names if not re.search(rf"[`. ]{name}[`(\n]", text)] == []


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_manual_gives_each_parameters_true_default(kind):
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", read(PAGES["parameters.md"]), re.MULTILINE)
    assert {(name, repr(value)) for name, value in kind().get_params().items()} <= set(rows)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("num_leaves", "max_leaves"),
        ("eta", "learning_rate"),
        ("colsample_bytree", "colsample"),
        ("min_data_in_leaf", "min_samples_leaf"),
        ("gamma", "min_gain"),
        ("lambda_l1", "reg_alpha"),
        ("tree_method", "splits"),
        ("linear_tree", "linear_leaves"),
        ("base_margin", "start_margin"),
    ],
)
def test_a_peers_parameter_is_answered_with_ours(theirs, ours):
    with pytest.raises(sw.ParameterError, match=rf"\b{ours}\b"):
        sw.BoostRegressor(**{theirs: 1})


def test_the_manuals_translations_lead_to_parameters_that_exist():
    known = {name for kind in ESTIMATORS for name in kind().get_params()}
    rows = re.findall(r"^\| (`.*`) \| `(\w+)` \|$", read(PAGES["parameters.md"]), re.MULTILINE)
    assert len(rows) > 30
    for peers_names, ours in rows:
        assert ours in known
        for theirs in re.findall(r"`(\w+)`", peers_names):
            with pytest.raises(sw.ParameterError, match=rf"\b{ours}\b"):
                sw.BoostRegressor(**{theirs: 1})
