"""One web service, asked politely: spaced requests, retries, and downloads that resume."""

import contextlib
import gzip
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3

from pico_ray import __version__
from pico_ray.console import progress, say
from pico_ray.errors import UserError
from pico_ray.runtime.files import move_into_place

TRIES = 5
LONGEST_WAIT_SECONDS = 600
_TIMEOUT_SECONDS = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 1 << 16


class Refused(UserError):
    """An answer that another try would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class TransientError(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, wait_seconds: float = 0) -> None:
        super().__init__(reason)
        self.wait_seconds = wait_seconds


class Service:
    def __init__(self, url: str, seconds_between_requests: float, mirror: str | None) -> None:
        """A mirror stands in for the scheme and host of `url`."""
        self.url = mirror.rstrip("/") + urlsplit(url).path if mirror else url
        self.host = urlsplit(self.url).netloc.rpartition("@")[2]
        self._spacing, self._next_request = seconds_between_requests, 0.0
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"pico-ray/{__version__}"

    def read[T](self, name: str, parse: Callable[[str], T], params: Mapping[str, Any] | None = None) -> T:
        """A small answer, through `parse`. That raises ValueError for a wrong one, such as a maintenance page."""

        def attempt() -> T:
            with self._get(name, params=params) as response:
                text = response.content.decode(errors="replace")
            try:
                return parse(text)
            except ValueError as error:
                raise TransientError(str(error)) from None

        return self._retry(name, attempt)

    def download(self, name: str, target: Path, part: Path, md5: str | None) -> None:
        """Collect a gzip file in `part`, and move it to `target` once it is whole."""
        validator = part.with_suffix(".validator")

        def attempt() -> None:
            self._receive(name, part, validator)
            if fault := damage(part, md5):
                part.unlink()
                raise TransientError(f"the file {fault}")

        self._retry(name, attempt, lambda: _size(part))
        move_into_place(part, target)
        validator.unlink()

    def _receive(self, name: str, part: Path, validator: Path) -> None:
        # NLM labels its .gz files as gzip-encoded for clients that accept that, which would then unpack them.
        headers = {"Accept-Encoding": "identity"}
        # With If-Range, a file that has changed comes whole instead of being joined to the start of the old one.
        if (done := _size(part)) and _size(validator):
            headers |= {"Range": f"bytes={done}-", "If-Range": validator.read_text()}
        with self._get(name, headers=headers) as response:
            if response.status_code == 200:
                done, tag = 0, response.headers.get("ETag", "W/")
                part.write_bytes(b"")
                validator.write_text(response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag)
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                return  # Nothing follows what we have, which is therefore whole or wrong.
            total = (done + (response.raw.length_remaining or 0)) >> 20
            with part.open("ab") as file, progress(name, total or None, "MB") as update:
                while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=False):
                    file.write(chunk)
                    update(file.tell() >> 20)

    def _get(self, name: str, **options: Any) -> requests.Response:
        time.sleep(max(0, self._next_request - time.monotonic()))
        self._next_request = time.monotonic() + self._spacing
        response = self._session.get(self.url + name, stream=True, timeout=_TIMEOUT_SECONDS, **options)
        if response.ok or response.status_code == 416:
            return response
        with response:
            status = f"{response.status_code} {response.reason}"
            if response.status_code in _PASSING_STATUSES:
                wait = 0.0
                with contextlib.suppress(urllib3.exceptions.InvalidHeader):
                    wait = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
                raise TransientError(status, wait)
            # ClinicalTrials.gov says in plain text what is wrong with a query.
            plain = response.status_code == 400 and response.headers.get("Content-Type", "").startswith("text/plain")
            detail = f": {response.text[:300].strip().rstrip('.')}" if plain else ""
        raise Refused(f"{self._address(name)} answered {status}{detail}.", response.status_code)

    def _retry[T](self, name: str, attempt: Callable[[], T], reached: Callable[[], int] = lambda: 0) -> T:
        """Try until `TRIES` attempts in a row have got no further."""
        furthest = reached()

        def count_afresh_if_further(state: Any) -> None:
            nonlocal furthest
            if reached() > furthest:
                furthest, state.attempt_number = reached(), 1

        def wait(state: Any) -> float:
            asked = getattr(state.outcome.exception(), "wait_seconds", 0)
            return max(asked, tenacity.wait_exponential()(state))

        def problem(state: Any) -> str:
            error = state.outcome.exception()
            return f"{self._address(name)}: {error if isinstance(error, TransientError) else 'the connection failed'}"

        def give_up(state: Any) -> NoReturn:
            if (seconds := state.upcoming_sleep) > LONGEST_WAIT_SECONDS:
                raise UserError(f"{problem(state)}. Run the same command in {seconds / 60:,.0f} minutes to continue.")
            raise UserError(f"{problem(state)}, after {TRIES} tries. Run the same command again to continue.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            after=count_afresh_if_further,
            wait=wait,
            stop=lambda state: state.attempt_number >= TRIES or state.upcoming_sleep > LONGEST_WAIT_SECONDS,
            before_sleep=lambda state: say(f"{problem(state)}. Trying again in {state.upcoming_sleep:.0f} s."),
            sleep=time.sleep,
            retry_error_callback=give_up,
        )
        try:
            return retrying(attempt)
        except requests.exceptions.SSLError:
            raise UserError(
                f"There is no secure connection to {self.host}. "
                "If your network has its own certificate, name its file in REQUESTS_CA_BUNDLE."
            ) from None

    def _address(self, name: str) -> str:
        """For messages, so without a mirror's password."""
        return self.host + urlsplit(self.url).path + name


def _may_pass(error: BaseException) -> bool:
    transient = (TransientError, requests.RequestException, urllib3.exceptions.HTTPError)
    return isinstance(error, transient) and not isinstance(error, requests.exceptions.SSLError)


def damage(path: Path, md5: str | None) -> str | None:
    """What is wrong with a gzip file, judged by its published checksum or else by the one inside it."""
    with path.open("rb") as file:
        if md5:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            return None if digest == md5 else "does not match its published checksum"
        with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(file) as content:
            if content.seek(0, os.SEEK_END):
                return None
    return "is not a whole gzip file"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
