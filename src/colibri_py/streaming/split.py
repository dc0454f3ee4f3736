"""How a token's experts are shared between the bus and the CPU. This decides; it moves no bytes."""

_SMOOTHING = 1 / 8  # the weight of the newest time in a running mean
_FORGIVENESS = 0.98  # an idle CPU's time shrinks by this, so that a slow spell does not last


class SplitPolicy:
    """The card copies some experts while the CPU computes the others, so both should end together.

    Args:
        upload_s: What it takes to copy one expert to the card, whose computing is short beside it.
    """

    def __init__(self, upload_s: float) -> None:
        self._upload_s = upload_s
        self._cpu_s = upload_s

    def uploads(self, missing: int) -> int:
        """How many of the experts that the card lacks to send there. A tie favours its cache."""

        def seconds(uploads: int) -> float:
            return max(uploads * self._upload_s, (missing - uploads) * self._cpu_s)

        best = min(reversed(range(missing + 1)), key=seconds)
        if missing and best == missing:
            self._cpu_s *= _FORGIVENESS
        return best

    def record_cpu(self, experts: int, seconds: float) -> None:
        self._cpu_s += _SMOOTHING * (seconds / experts - self._cpu_s)
