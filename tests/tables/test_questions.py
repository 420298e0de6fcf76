"""What is unclear about a file comes as a question, with choices that settle it."""

import pytest
import xlsxwriter

from slopewood.tables.options import AmbiguityError, Reading
from slopewood.tables.reader import Reader


def read(path, reading):
    reader = Reader(path, [], reading)
    return reader.learn(reader.read_raw(), [0], {}).to_series().cast(str).to_list(), reader.notes()


def answer(question, label):
    assert "--" not in question.text
    assert not any("--" in choice.label for choice in question.choices)
    (choice,) = [choice for choice in question.choices if label in choice.label]
    return Reading().answering([choice])


@pytest.mark.parametrize(
    ("content", "label", "first_column"),
    [
        (b"x;y\n1.234;a\n12;b\n", "decimal comma", ["1234.0", "12.0"]),
        (b"x;y\n1.234;a\n12;b\n", "decimal point", ["1.234", "12.0"]),
        (b"x,y\n01/02/2024,a\n", "Month, day", ["2024-01-02 00:00:00.000000"]),
        (b"1.5,2\n3.5,4\n", "x0, x1", ["1.5", "3.5"]),
        (b"1.5,2\n3.5,4\n", "Row 1 holds the names", ["3.5"]),
        (b"x,y\n1,a\n2,b\nask,c\n", "“ask” as missing", ["1.0", "2.0", None]),
        (b"x,y\n1,a\n2,b\nask,c\n", "Leave out row 4", ["1.0", "2.0"]),
        (b"x,y\n1.5 kg,a\n2 kg,b\n", "unit “kg”", ["1.5", "2.0"]),
        ("x,y\n$1.50,a\n€3,b\n".encode(), "unit “€”", ["1.5", "3.0"]),
        (b"x,y\n1,a\n2,b\n3\n", "absent cells", ["1.0", "2.0", "3.0"]),
        (b"x,y\n1,a\n2,b\n3,c,d\n", "Leave out row 4", ["1.0", "2.0"]),
        (b"x,y\na,1\nb,2\nTotal,3\n", "Leave out row 4", ["a", "b"]),
        (b"x,y\na,1\nb,2\nTotal,3\n", "Keep such rows", ["a", "b", "Total"]),
        ("x,y\nťa,1\n".encode("cp1250"), "Central European", ["ťa"]),
    ],
)
def test_a_choice_settles_its_question(tmp_path, content, label, first_column):
    (path := tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(AmbiguityError, match="--") as caught:
        read(path, Reading())
    assert read(path, answer(caught.value.question, label))[0] == first_column


@pytest.mark.parametrize(
    ("content", "assumed", "label", "chosen"),
    [
        (b"x;y\n1,735;a\n", "1.735", "decimal point", "1735.0"),
        ("x,y\nЯ,1\n".encode("cp1251"), "ß", "Cyrillic", "Я"),
    ],
)
def test_an_assumption_offers_the_other_readings(tmp_path, content, assumed, label, chosen):
    (path := tmp_path / "t.csv").write_bytes(content)
    values, (note,) = read(path, Reading())
    assert values == [assumed]
    assert "--" in note
    assert read(path, answer(note.question, label)) == ([chosen], [])


def test_each_sheet_of_a_workbook_is_a_choice(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "t.xlsx") as book:
        for name in ("Old", "New"):
            book.add_worksheet(name).write_column(0, 0, ["x", name])
    with pytest.raises(AmbiguityError, match="--sheet") as caught:
        read(path, Reading())
    assert read(path, answer(caught.value.question, "New"))[0] == ["New"]
