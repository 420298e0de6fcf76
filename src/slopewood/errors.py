"""The errors that slopewood raises. Those for bad input are a ValueError or a TypeError."""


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
