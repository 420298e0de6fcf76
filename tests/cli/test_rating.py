import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import slopewood as sw


def write_policies():
    rng = np.random.default_rng(0)
    years, zone = rng.uniform(0.1, 9, 300), rng.choice(["=1+1", "north"], 300)
    claims = rng.poisson(years * np.where(zone == "north", 2, 1))
    pl.DataFrame({"years": years, "zone": zone, "claims": claims}).write_csv("t.csv")


FIT = "fit t.csv -o m.slope --target claims --loss poisson --exposure years --holdout 0"


def test_the_workbook_holds_the_rating_table_with_its_text_as_text(shell):
    write_policies()
    shell(f"{FIT} --additive")
    assert shell.json("rating m.slope -o rates.xlsx --interval 0.8")["rows"] == 5
    expected = sw.load("m.slope").rating_table(0.8, "polars").fill_nan(None)
    assert "=1+1" in expected["label"]
    assert_frame_equal(pl.read_excel("rates.xlsx"), expected, check_dtypes=False)
    assert shell.json("rating m.slope")[0]["lower"] is None
    assert "--interval must be" in shell.mistake("rating m.slope --interval 95")
    assert "would replace" in shell.mistake("rating m.slope -o m.slope")


def test_other_models_have_no_rating_table_and_none_lists_exposure_as_a_reason(shell):
    write_policies()
    shell(f"{FIT} --n-estimators 2")
    assert "--additive" in shell.mistake("rating m.slope")
    assert list(shell.json("explain m.slope t.csv")["importance"]) == ["zone"]
    lines = shell("explain m.slope t.csv --row 2").strip().splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["base", "zone", "total"]
