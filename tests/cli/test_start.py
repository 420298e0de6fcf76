import sys
from pathlib import Path

import pytest
from samples import run_python
from sklearn.datasets import load_breast_cancer

import slopewood as sw
from slopewood.cli import main


def test_the_demo_saves_a_model_that_works_without_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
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
    monkeypatch.setitem(sys.modules, "rich", None)
    for command in ("fit", "predict", "evaluate", "explain", "check", "export", "rating"):
        assert 'pip install ".[cli]"' in shell.mistake(f"{command} --help")
    assert "--port" in shell.mistake("playground --port 0")
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("t.csv --monotone-constraints -1,0", {"monotone_constraints": [-1, 0]}),
        ("--linear-leaves t.csv", {"linear_leaves": True}),
        ("--linear-leaves false t.csv", {"linear_leaves": False}),
        ("--linear-leaves --no-linear-guard t.csv", {"linear_leaves": True, "linear_guard": False}),
        ("--missing -x --max-depth=none -- t.csv", {"max_depth": None}),
    ],
)
def test_a_flag_takes_its_value_and_no_other_word(shell, flags, expected):
    Path("t.csv").write_text("a,b,-y\n" + "".join(f"{i},{i % 3},{-i / 2}\n" for i in range(30)))
    shell(f"fit --target -y --n-estimators 2 --holdout 0 {flags}")
    assert expected.items() <= sw.load("t.slope").get_params().items()


def test_an_unknown_flag_gets_a_suggestion(shell):
    assert "Did you mean --max-depth?" in shell.mistake("fit t.csv --max-dept 3")
    assert "use --learning-rate" in shell.mistake("fit t.csv --eta=0.1")
    assert "use --quantile" in shell.mistake("fit t.csv --alpha 0.9 --loss quantile")
    assert "unknown flag --eta" in shell.mistake("predict m.slope t.csv --eta 0.1")
