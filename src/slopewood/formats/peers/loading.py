"""Recognising XGBoost's and LightGBM's files by their contents."""

import os
from typing import Any, BinaryIO

import numpy as np

from slopewood.errors import ModelFileError
from slopewood.formats.limits import MOST_PEER_BYTES, check_limit
from slopewood.formats.peers import lightgbm_reader, xgboost_reader
from slopewood.model.model import Model, check_model

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def parse(file: BinaryIO) -> tuple[Model, dict[str, Any]]:
    """A checked model, and its estimator's description."""
    start = file.read(64)
    for reader in xgboost_reader, lightgbm_reader:
        if reader.recognises(start):
            break
    else:
        raise ModelFileError(
            "this is not a slopewood model file, XGBoost's JSON or UBJSON, or LightGBM's text. "
            "XGBoost's old binary files must first be saved again by XGBoost, as .json."
        )
    check_limit(file.seek(0, os.SEEK_END), MOST_PEER_BYTES, "bytes")
    file.seek(0)
    try:
        with np.errstate(all="ignore"):  # what overflows is refused below
            model, description = reader.parse(file.read())
    except ModelFileError:
        raise
    except _MALFORMED as error:
        raise ModelFileError(f"the model is corrupt or truncated ({error!r:.100}).") from error
    check_model(model)
    return model, description
