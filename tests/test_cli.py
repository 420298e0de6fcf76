from samples import run_python
from sklearn.datasets import load_breast_cancer

import slopewood as sw
from slopewood.cli import main


def test_the_demo_saves_a_model_that_works(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "demo.slope")]) == 0
    assert "log loss" in capsys.readouterr().out
    data = load_breast_cancer()
    assert sw.load(tmp_path / "demo.slope").score(data.data, data.target_names[data.target]) > 0.95


def test_an_unwritable_path_is_one_line_and_status_2(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "absent" / "demo.slope")]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_help_needs_no_heavy_import():
    script = "import sys, slopewood.cli; print({'numba', 'sklearn', 'numpy'} & set(sys.modules))"
    assert run_python(script) == "set()"
