"""Asking Hugging Face: patiently, quietly, and with one line for whatever goes wrong."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors, utils
from huggingface_hub.utils import httpx

from colibri_py.errors import CheckpointError, ColibriError
from colibri_py.hub.cache import GIT_HASH, Listing

FIRST_WAIT_S = 0.5  # and twice as long each time
MOST_TRIES = 8
MOST_WAIT_S = 600  # for one request. The hub's rate limits are over five minutes.
_MOST_FIRST_CONTACTS = 3  # a machine without a network should learn that soon
_NOTICEABLE_WAIT_S = 5
_PASSING_STATUSES = {408, 429, *range(500, 600)}
_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout)
_BROKEN_CONNECTION = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Hub:
    """The requests of one download.

    Attributes:
        stop: Once set, threads that wait or download raise CancelledError.
        has_answered: Whether the hub has been reached.
    """

    def __init__(self, hub_id: str) -> None:
        self.hub_id = hub_id
        self.stop = threading.Event()
        self.has_answered = False

    def latest_commit(self) -> str:
        ask = huggingface_hub.HfApi().model_info
        commit = self.patiently(partial(ask, self.hub_id, timeout=_timeout_s())).sha
        if not commit or not GIT_HASH.fullmatch(commit):
            raise CheckpointError(f"Hugging Face names no commit of {self.hub_id}")
        return commit

    def listing(self, commit: str) -> Listing:
        """`list_repo_tree` has no time limit, and a patience of its own."""

        def read_page(url: str) -> httpx.Response:
            with self.get(url) as response:
                response.read()
                return response

        sizes: Listing = {}
        url: str | None
        url = f"{constants.ENDPOINT}/api/models/{self.hub_id}/tree/{commit}?recursive=true"
        while url:
            page = self.patiently(partial(read_page, url))
            sizes |= {item["path"]: item["size"] for item in page.json() if item["type"] == "file"}
            url = page.links.get("next", {}).get("url")
        return sizes

    @contextmanager
    def get(
        self, url: str, first_byte: int = 0, end: int | None = None
    ) -> Iterator[httpx.Response]:
        """One try. The client drops the token where a redirect leaves the hub."""
        headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        if first_byte or end:
            headers["Range"] = f"bytes={first_byte}-{end - 1 if end else ''}"
        client = huggingface_hub.get_session()
        with client.stream("GET", url, headers=headers, timeout=_timeout_s()) as response:
            huggingface_hub.hf_raise_for_status(response)
            yield response

    def patiently(self, request: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
        """`request()`, again after each passing failure. New `progress` starts the count anew."""
        failures, waited_s, furthest = 0, 0.0, progress()
        while True:
            try:
                result = request()
            except (*_BROKEN_CONNECTION, errors.HfHubHTTPError) as error:
                if progress() > furthest:
                    failures, waited_s, furthest = 0, 0.0, progress()
                failures += 1
                wait_s = self._wait_after(error, failures)
                if wait_s is None:
                    raise
                waited_s += wait_s
                if waited_s > MOST_WAIT_S:
                    raise CheckpointError(
                        f"Hugging Face asks for a wait of {wait_s:,.0f} s before it serves "
                        f"{self.hub_id}, and colibri waits {MOST_WAIT_S} s at most: try again later"
                    ) from None
                if wait_s >= _NOTICEABLE_WAIT_S:
                    _log.warning("%s; trying again in %.0f s", _first_line(error), wait_s)
                self._sleep(wait_s)
            else:
                self.has_answered = True
                return result

    def _wait_after(self, error: Exception, failures: int) -> float | None:
        """None if another try would not help."""
        asked_s = 0.0
        self.has_answered |= not isinstance(error, _NO_CONNECTION)
        if isinstance(error, errors.HfHubHTTPError):
            if error.response.status_code not in _PASSING_STATUSES:
                return None
            asked_s = _asked_wait_s(error.response)
        if failures >= (MOST_TRIES if self.has_answered else _MOST_FIRST_CONTACTS):
            return None
        return max(asked_s, FIRST_WAIT_S * 2.0 ** (failures - 1))

    def _sleep(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise CancelledError


def _asked_wait_s(response: httpx.Response) -> float:
    """Retry-After is a number of seconds or a date. The hub's own limits use another header."""
    after: str = response.headers.get("Retry-After", "")
    if after.isdecimal():
        return float(after)
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    limit = utils.parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and response.status_code == 429 else 0


def _timeout_s() -> int:
    return constants.HF_HUB_DOWNLOAD_TIMEOUT


@contextmanager
def talking_to_hub(hub_id: str) -> Iterator[None]:
    try:
        with _quiet_hub():
            yield
        return
    except ColibriError:
        raise
    except errors.GatedRepoError:
        reason = "Hugging Face gates it: accept its terms there, and log in or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "Hugging Face has no such model (a private one needs HF_TOKEN)"
    except (errors.OfflineModeIsEnabled, *_NO_CONNECTION) as error:
        reason = f"cannot be fetched from Hugging Face: {_first_line(error)}"
    except Exception as error:  # of the HTTP client or the disk, or a reply that makes no sense
        reason = f"its download failed: {_first_line(error)}"
    raise CheckpointError(f"{hub_id} is not a folder, and {reason}")


def _first_line(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):  # its own first line may be a request's id
        response = error.response
        return f"Hugging Face answered {response.status_code} {response.reason_phrase}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Hold back the hub's warnings, and its progress bars unless stderr is a terminal."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    # The variable, where set, overrules these calls, and the hub warns about them.
    user_chose = "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    hide_bars = not (user_chose or sys.stderr.isatty() or utils.are_progress_bars_disabled())
    logger.setLevel(logging.ERROR)
    if hide_bars:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hide_bars:
            utils.enable_progress_bars()
