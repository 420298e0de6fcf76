import pytest
from cli.shell import Shell, houses

from slopewood.cli import main


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


@pytest.fixture(scope="session")
def prices(tmp_path_factory):
    """A model of `houses()`, fitted from a clean CSV file."""
    folder = tmp_path_factory.mktemp("prices")
    houses().write_csv(folder / "houses.csv")
    flags = ["--target", "price", "--n-estimators", "10", "--holdout", "0"]
    assert main(["fit", str(folder / "houses.csv"), "-o", str(folder / "m.slope"), *flags]) == 0
    return folder / "m.slope"
