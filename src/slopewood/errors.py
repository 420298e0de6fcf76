"""The errors that slopewood raises. Those for bad input are a ValueError or a TypeError."""

import re
from collections.abc import Mapping
from typing import Any


class ParameterError(ValueError, TypeError):
    """A parameter is unknown, out of range or at odds with another."""


class DataError(ValueError):
    """A table, target or weight holds something that cannot be used."""


class ColumnTypeError(TypeError, ValueError):
    """A column is of a type that cannot be used, or not the type it had in training."""


class ClusterError(RuntimeError):
    """There is no cluster, or it lost a worker."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or it has too little memory."""


class ModelFileError(ValueError):
    """A model file is damaged, foreign or too new, or a model cannot be saved."""


class UsageError(ValueError):
    """Something in a command or its files that the user can correct."""


def reworded(message: str, rows: Any, words: Mapping[str, str]) -> str:
    """A message with each "row i" numbered `rows[i]`, and with other words for some."""

    def reword(found: re.Match[str]) -> str:
        if found[1] and int(found[1]) < len(rows):
            return f"row {rows[int(found[1])]}"
        return words.get(found[0], found[0])

    # Quoted text is matched only so that it is left alone.
    patterns = [r"(?<!\w)'[^']*'", r"\brow (\d+)", *(rf"\b{word}\b" for word in words)]
    return re.sub("|".join(patterns), reword, message)
