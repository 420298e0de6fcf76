import sys

import pytest
from samples import run_python
from sklearn.datasets import load_breast_cancer

import slopewood as sw
from slopewood.cli import main


def test_the_demo_saves_a_model_that_works_without_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    assert main(["demo", "-o", str(tmp_path / "demo.slope")]) == 0
    assert "log loss" in capsys.readouterr().out
    data = load_breast_cancer()
    assert sw.load(tmp_path / "demo.slope").score(data.data, data.target_names[data.target]) > 0.95


def test_an_unwritable_path_is_one_line_and_status_2(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "absent" / "demo.slope")]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_help_needs_no_heavy_import():
    script = """
        import contextlib, io, sys
        from slopewood.cli import main
        for command in ([], ["predict"], ["fit"]):
            with contextlib.redirect_stdout(io.StringIO()):
                assert main([*command, "--help"]) == 0
            print(*{"numba", "sklearn", "polars", "rich", "numpy"} & set(sys.modules), end=";")
    """
    assert run_python(script) == ";;numpy;"


def test_the_version_is_printed(shell):
    assert shell("--version").strip() == sw.__version__


def test_without_the_extra_only_the_table_commands_are_refused(shell, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "typer", None)
    for command in ("fit", "predict", "evaluate", "explain", "check", "export"):
        assert 'pip install ".[cli]"' in shell.mistake(f"{command} --help")
    assert "--port" in shell.mistake("playground --port 0")
    with pytest.raises(SystemExit):
        main([])
    assert "demo" in capsys.readouterr().out
