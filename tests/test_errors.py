"""Errors say in fields which row, column and parameter are at fault."""

import ast
import pickle
from pathlib import Path
from string import Formatter

import numpy as np
import pandas as pd
import pytest

import slopewood as sw
from slopewood.errors import message

# A name with braces and a row number must not be taken for part of a template.
ODD = "{y} row 1"
X = pd.DataFrame({ODD: np.arange(6.0), "city": list("aabbcc")})
Y = np.arange(6.0)


def changed(values, row, value):
    values = np.array(values, object)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("settings", "arguments", "row", "column", "parameter"),
    [
        ({"max_depth": 0}, {}, None, None, "max_depth"),
        ({"drop_rate": 0.5}, {}, None, None, "drop_rate"),
        ({"monotone_constraints": {ODD: 2}}, {}, None, ODD, "monotone_constraints"),
        ({"offset": "town"}, {}, None, "town", "offset"),
        ({"offset": ODD}, {"X": X.assign(**{ODD: [0, 1, np.inf, 3, 4, 5]})}, 2, ODD, "offset"),
        ({}, {"y": changed(Y, 4, np.nan)}, 4, None, "y"),
        ({"loss": "gamma"}, {"y": changed(Y + 1, 3, -1.0)}, 3, None, "y"),
        ({}, {"sample_weight": changed(Y, 5, -1.0)}, 5, None, "sample_weight"),
        ({}, {"X": X.assign(**{ODD: changed(Y, 0, "n/a")})}, 0, ODD, None),
        ({}, {"eval_set": (X, changed(Y, 1, np.inf))}, 1, None, "y"),
        ({}, {"eval_set": (X[["city"]], Y)}, None, ODD, "X"),
    ],
)
def test_an_error_has_its_row_column_and_parameter(settings, arguments, row, column, parameter):
    with pytest.raises((sw.DataError, sw.ParameterError, sw.ColumnTypeError)) as caught:
        sw.BoostRegressor(n_estimators=1, **settings).fit(**{"X": X, "y": Y} | arguments)
    # A cluster's workers send their errors as pickles.
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.row, error.column, error.parameter) == (row, column, parameter)
        assert all(str(field) in str(error) for field in (row, column, parameter) if field)


def test_renumbering_changes_rows_and_no_other_number():
    where = message("{!r} in row {row}", "row 0", row=1)
    error = sw.DataError.of("column {column} has {} and {:.1f}.", where, 1, column=ODD)
    renumbered = error.renumbered([10, 20])
    assert str(renumbered) == "column '{y} row 1' has 'row 0' in row 20 and 1.0."
    assert (type(renumbered), renumbered.row) == (sw.DataError, 20)


def count_fields(template):
    fields = [(name, spec) for _, name, spec, _ in Formatter().parse(template) if name is not None]
    n_values = sum(count_fields(spec)[0] if name else 1 for name, spec in fields)
    return n_values, {name for name, _ in fields} & {"row", "column", "parameter"}


def test_every_template_gets_the_values_that_it_needs():
    for path in Path(sw.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if name == "message" or name.lower().endswith("error.of"):
                template, *values = node.args
                where = f"{path.name}:{node.lineno}"
                assert not isinstance(template, ast.JoinedStr), where
                if isinstance(template, ast.Constant) and ast.Starred not in map(type, values):
                    keywords = {keyword.arg for keyword in node.keywords} - {"eval_set"}
                    assert count_fields(template.value) == (len(values), keywords), where
