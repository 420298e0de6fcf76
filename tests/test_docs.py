"""The manual's examples run, its links lead somewhere, and its reference is current."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import slopewood as sw
from slopewood.config.declaration import PEER_NAMES

ROOT, PACKAGE = Path(__file__).parent.parent, Path(sw.__file__).parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLE.search(read(PAGES[name]))])
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    namespace = {}
    for example in EXAMPLE.findall(read(PAGES[name])):
        exec(compile(example, name, "exec"), namespace)
        plt.close("all")
    assert len(namespace) > 1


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
    for kind in (getattr(sw, name) for name in sw.__all__):
        if hasattr(kind, "fit"):
            names += kind().get_params()
            names += [name for name in dir(kind) if name.startswith(("predict", "staged"))]
    assert [name for name in names if not re.search(rf"[`. ]{name}[`(\n]", text)] == []


def test_a_peers_parameter_is_answered_with_ours():
    for theirs, ours in PEER_NAMES.items():
        with pytest.raises(sw.ParameterError, match=re.escape(ours)):
            sw.BoostRegressor(**{theirs: 1})
