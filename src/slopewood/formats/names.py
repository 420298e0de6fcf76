"""The export formats. This module imports nothing, so that the command's help is quick."""

FORMATS = ("onnx", "c", "sql", "sqlite", "duckdb", "postgresql", "xgboost", "lightgbm")
SUFFIXES = {
    ".onnx": "onnx",
    ".c": "c",
    ".sql": "sql",
    ".json": "xgboost",
    ".ubj": "xgboost",
    ".txt": "lightgbm",
}
