"""A PostgreSQL server of the tests' own, on a socket in a private folder."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def lacking(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")


@pytest.fixture(scope="session")
def compiler():
    return shutil.which("cc") or lacking("a C compiler")


@pytest.fixture(scope="session")
def postgresql():
    """The server's connection string."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    programs = Path(found[-1] or lacking("PostgreSQL")).parent
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder:

        def call(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        call("initdb", "--auth=trust", "--username=tests", "--no-sync", "--no-locale", "-E", "UTF8")
        options = f"-k {folder} -p 5432 -c listen_addresses='' -c fsync=off"
        call("pg_ctl", "start", "--log", f"{folder}/log", "-o", options)
        try:
            yield f"host={folder} port=5432 user=tests dbname=postgres"
        finally:
            call("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture
def verify(request, tmp_path):
    """Export a model to a format, and run it there on a table."""

    def run(model, format, table):
        if format == "c":
            request.getfixturevalue("compiler")
        connection = request.getfixturevalue("postgresql") if format == "postgresql" else None
        return model.export(tmp_path / "model", format, table, connection)

    return run
