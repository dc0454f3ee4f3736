"""The errors that colibri raises on purpose. Each message names the cause, and the file if any."""


class ColibriError(Exception):
    """The base of every error below."""


class CheckpointError(ColibriError):
    """A model's files are missing, damaged, or of a kind that colibri does not run."""


class InputError(ColibriError, ValueError):
    """A prompt, setting or array cannot be used as given."""


class ContextError(InputError):
    """A prompt leaves no room for a reply.

    Attributes:
        tokens: The prompt's length or, unless `is_exact`, the least that it can be.
        reason: Why the context cannot be made larger, or empty.
    """

    def __init__(self, tokens: int, context: int, is_exact: bool = True, reason: str = "") -> None:
        super().__init__(tokens, context, is_exact, reason)
        self.tokens = tokens
        self.context = context
        self.is_exact = is_exact
        self.reason = reason

    def __str__(self) -> str:
        return f"{self._excess()}: {self.reason}" if self.reason else self._excess()

    def _excess(self) -> str:
        if self.tokens == self.context and self.is_exact:
            return (
                f"the prompt fills the context of {self.context} tokens, leaving none for a reply"
            )
        count = self.tokens if self.is_exact else f"at least {self.tokens}"
        return f"the prompt has {count} tokens, more than the context of {self.context}"


class ComputeError(ColibriError):
    """The computation failed: memory ran out, a device broke down, or a result is not finite."""


class DeviceError(ComputeError):
    """A GPU cannot start, or has broken down."""


class WatchdogError(DeviceError):
    """The system ended a GPU's work for taking too long. The same work can be tried again."""
