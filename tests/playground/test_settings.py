import pytest

from slopewood.playground.settings import LineSettings, PlaneSettings
from slopewood.playground.widgets import Playground


def test_the_defaults_and_ranges_are_the_lectures():
    sliders = {
        name: (control.form["values"], PlaneSettings().texts()[name])
        for name, control in PlaneSettings.controls().items()
        if control.form.get("kind") == "slider"
    }

    assert sliders == {
        "depth": (list("123456"), "2"),
        "learning_rate": (["0.03", "0.1", "0.2", "0.5", "1"], "0.2"),
        "trees": ([str(n) for n in range(10, 151, 10)], "40"),
        "subsample": ([*(f"0.{n}" for n in range(2, 10)), "1"], "1"),
        "rotation": ([str(n) for n in range(0, 181, 15)], "0"),
        "noise": (["0", "0.025", "0.05", "0.075", "0.1", "0.125", "0.15", "0.175", "0.2"], "0.05"),
    }
    assert PlaneSettings() == PlaneSettings(
        dataset="xor", seed=42, newton=True, rotate_trees=False, sized=True, stage=10
    )


@pytest.mark.parametrize(
    "settings",
    [
        PlaneSettings(noise=0.075, newton=False, added=((0.5, -1.25, 1),), lock=("depth", "seed")),
        LineSettings(outlier_x=0.3, outlier_y=-1.7, guard=False),
    ],
)
def test_settings_survive_being_written_as_text(settings):
    assert type(settings).from_texts(settings.texts()) == settings


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("depth", "7", "depth must be one of 1, 2, 3, 4, 5, 6; got “7”."),
        ("trees", "45", "trees must be one of 10, 20, 30, …, 150; got “45”."),
        ("noise", "nan", "noise must be one of 0, 0.025, 0.05, …, 0.2; got “nan”."),
        ("seed", "0", "seed must be a whole number from 1 to 10,000; got “0”."),
        ("seed", "9" * 5000, "seed must be a whole number"),
        ("newton", "yes", "newton must be on or off; got “yes”."),
        ("dataset", "moons", "dataset must be one of xor, circle"),
        ("added", "3_0_1", "added must be at most 200 points within ±2.1"),
        ("added", "0_nan_1", "added must be"),
        ("added", "0_0_2", "added must be"),
        ("added", ",".join(["0_0_1"] * 201), "added must be"),
        ("lock", "dept", "There is no setting “dept” to lock."),
        ("dept", "3", "There is no setting “dept”. The settings are added, dataset, depth"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_setting_is_named_and_the_good_ones_still_apply(name, text, message):
    settings, (problem,) = PlaneSettings().with_texts([(name, text), ("rotation", "45")])

    assert settings == PlaneSettings(rotation=45)
    assert problem.startswith(message)
    assert len(problem) < 250


def test_settings_that_contradict_each_other_are_reported():
    settings, problems = PlaneSettings().with_texts([("stage", "41"), *[("depth", "3")] * 2])

    assert settings == PlaneSettings(stage=40, depth=3)
    assert problems == [
        "depth is given more than once.",
        "stage must be at most trees (40); got 41.",
    ]


def test_a_widget_starts_from_its_keywords():
    start = Playground(dataset="wave", learning_rate=1, newton=False).spec["start"]
    assert (start["dataset"], start["learning_rate"], start["newton"]) == ("wave", "1", "off")


@pytest.mark.parametrize("keywords", [{"depth": 9}, {"depth": None}, {"newton": "no"}, {"dpth": 2}])
def test_a_widget_refuses_bad_keywords_by_name(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        Playground(**keywords)
