"""Arithmetic on float64 as text that C and SQL read alike."""

from dataclasses import dataclass

from slopewood.model.schema import Operation

SYMBOLS = {
    Operation.DIFFERENCE: "-",
    Operation.SUM: "+",
    Operation.PRODUCT: "*",
    Operation.RATIO: "/",
}


@dataclass(frozen=True)
class Formula:
    """Stands in for a number in Python code, and records what is done to it."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: "Formula | float") -> "Formula":
        return Formula(f"({self} + {other})")

    def __sub__(self, other: "Formula | float") -> "Formula":
        return Formula(f"({self} - {other})")

    def __mul__(self, other: "Formula | float") -> "Formula":
        return Formula(f"{self} * {other}")

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return Formula(f"{self} / {other}")

    def __floor__(self) -> "Formula":
        return Formula(f"floor({self})")
