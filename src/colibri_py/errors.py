"""The errors that colibri raises on purpose. Each message names the cause, and the file if any."""


class ColibriError(Exception):
    """The base of every error below."""


class CheckpointError(ColibriError):
    """A model's files are missing, damaged, or of a kind that colibri does not run."""


class InputError(ColibriError, ValueError):
    """A prompt, setting or array cannot be used as given."""


class ComputeError(ColibriError):
    """The computation failed: memory ran out, a device broke down, or a result is not finite."""


class DeviceError(ComputeError):
    """A GPU cannot start, or has broken down."""
