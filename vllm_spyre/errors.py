"""The errors that users are meant to read."""


class ConfigError(ValueError):
    """A setting or a model cannot be served. The message names the cause and the fix."""


class DeviceError(RuntimeError):
    """A call broke the device's contract."""
