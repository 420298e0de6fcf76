"""The formats that a model can be exported to. This module imports nothing, for quick help."""

FORMATS = ("onnx", "c", "sql", "sqlite", "duckdb", "postgresql", "xgboost", "lightgbm")
SUFFIXES = {
    ".onnx": "onnx",
    ".c": "c",
    ".sql": "sql",
    ".json": "xgboost",
    ".ubj": "xgboost",
    ".txt": "lightgbm",
}
