"""Moves a token worker's objects: by presigned URL where it can reach S3, and otherwise through the API."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any, cast
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError

from paceline.errors import MissingObjectError, OutageError, PacelineError
from paceline.plane.interface import Ticket
from paceline.plane.pieces import MAX_PIECE_BYTES, MIN_PIECE_BYTES, Piece, spans
from paceline.plane.wire import LINK_SECONDS, RemoteCalls

log = logging.getLogger(__name__)

PIECES_AT_ONCE = 4
SMALL_BYTES = 1 << 18
"""So little goes through the API at once, as to ask for a link would take as long."""
SHUNNED_SECONDS = 600.0
"""For so long after a link has failed, that store is reached through the API."""
_BLOCK_BYTES = 1 << 20
_MAX_LINKS = 1000


class TooLargeError(PacelineError):
    """A request was refused for its size."""


class Objects:
    """Whatever goes wrong with a link, the API is asked instead, and so only its errors count."""

    def __init__(self, api: RemoteCalls, url: str) -> None:
        self.piece_bytes = MAX_PIECE_BYTES
        """Shrinks to what a proxy lets through."""
        self._api = api
        # Whoever reaches the API by TLS does not expect the data to travel in the clear.
        self._schemes = ("https",) if url.startswith("https:") else ("http", "https")
        self._pools = cache(_way_to)
        self._links: dict[object, tuple[float, str | None]] = {}
        self._shunned: dict[object, float] = {}
        """Until when, by a store's address, or by an attempt's input."""

    def read(
        self, ticket: Ticket, field: str | None, key: str, start: int, stop: int, version: str | None = None
    ) -> bytes:
        if stop - start > SMALL_BYTES and not self._shuns((ticket, field)):
            blocks = []
            for stored, first, last in spans(key, start, stop):
                url = self._link(ticket, field, key, version, stored)
                if not (url and self._may_use(url)):
                    self._shun((ticket, field))
                    break
                if (block := self._get(url, first, last, version)) is None:
                    break
                blocks.append(block)
            else:
                return b"".join(blocks)
        return self._api.read(ticket, field, key, start, stop, version)

    def _link(self, ticket: Ticket, field: str | None, key: str, version: str | None, stored: str) -> str | None:
        until, url = self._links.get(address := (ticket, field, stored, version), (0.0, None))
        if (clock := time.monotonic()) > until:
            url = self._api.link(ticket, field, key, version, stored)
            if len(self._links) > _MAX_LINKS:
                self._links = {}
            self._links[address] = clock + LINK_SECONDS / 2, url
        return url

    def _get(self, url: str, start: int, stop: int, version: str | None) -> bytes | None:
        headers = {"Range": f"bytes={start}-{stop - 1}"} | ({"If-Match": version} if version else {})
        try:
            with self._request("GET", url, headers=headers, preload_content=False) as answer:
                tag = answer.headers.get("etag", "").strip('"')
                is_range = answer.status == 206 and answer.length_remaining == stop - start
                if is_range and (not version or tag == version.strip('"')):
                    return answer.read(decode_content=False)
                self._refused(url, answer.status)
        except HTTPError as error:
            self._failed(url, error)
        return None

    def write(self, ticket: Ticket, save: str, number: int, file: IO[bytes]) -> str:
        size, lock = file.seek(0, os.SEEK_END), threading.Lock()

        def blocks(piece: Piece) -> Iterator[bytes]:
            for offset in range(0, piece.length, _BLOCK_BYTES):
                with lock:
                    file.seek(piece.start + offset)
                    block = file.read(wanted := min(_BLOCK_BYTES, piece.length - offset))
                if len(block) < wanted:
                    raise PacelineError("a file shrank while it was being stored")
                yield block

        def put(step: int, linked: set[str], place: int) -> str:
            piece = Piece(save, number, size, step, place)
            if size > SMALL_BYTES and not self._shuns((ticket, None)):
                key, url = self._api.link_piece(ticket, piece)
                if not (url and self._may_use(url)):
                    self._shun((ticket, None))
                elif self._put(url, piece, blocks(piece)):
                    linked.add(url.partition("?")[0])
                    return key
            return self._api.write_piece(ticket, piece, cast(IO[bytes], blocks(piece)))

        while True:
            step, linked = self.piece_bytes, set[str]()
            threads = ThreadPoolExecutor(PIECES_AT_ONCE, thread_name_prefix="upload")
            try:
                (key,) = set(threads.map(partial(put, step, linked), range(max(1, -(-size // step)))))
            except TooLargeError:
                if step == MIN_PIECE_BYTES:
                    raise
                self.piece_bytes = min(self.piece_bytes, step // 4)
                continue
            finally:
                threads.shutdown(cancel_futures=True)
            if not linked:
                return key
            # On this machine the store's address may be another server's, which says yes to anything.
            with suppress(MissingObjectError):
                if self._api.size(ticket, None, key) == size:
                    return key
            self._shun_store(min(linked), "what was put there has not arrived")
            raise OutageError("the object store lacks an object that it took")

    def _put(self, url: str, piece: Piece, blocks: Iterator[bytes]) -> bool:
        headers = {"Content-Length": str(piece.length)}
        try:
            status = self._request("PUT", url, body=blocks, headers=headers).status
        except HTTPError as error:
            self._failed(url, error)
            return False
        if status != 200:
            self._refused(url, status)
        return status == 200

    def _request(self, method: str, url: str, **options: Any) -> urllib3.BaseHTTPResponse:
        return self._pools(*urlsplit(url)[:2]).request(method, url, redirect=False, **options)

    def _refused(self, url: str, status: int) -> None:
        if status not in (206, 404, 412, 416, 429, 500, 503):  # these concern one object, or one moment
            self._shun_store(url, f"it answers {status}")

    def _failed(self, url: str, error: HTTPError) -> None:
        if not isinstance(error, ProtocolError):  # only one connection broke
            self._shun_store(url, type(error).__name__)  # its message may quote the link

    def _may_use(self, url: str) -> bool:
        return (parts := urlsplit(url)).scheme in self._schemes and not self._shuns(parts.netloc)

    def _shun_store(self, url: str, why: str) -> None:
        if not self._shuns(store := urlsplit(url).netloc):
            log.info("Objects go through the API for now, as this worker cannot use %s: %s.", store, why)
        self._shun(store)

    def _shun(self, key: object) -> None:
        clock = time.monotonic()
        still = {each: until for each, until in list(self._shunned.items()) if until > clock}
        self._shunned = still | {key: clock + SHUNNED_SECONDS}

    def _shuns(self, key: object) -> bool:
        return self._shunned.get(key, 0.0) > time.monotonic()


def _way_to(scheme: str, host: str) -> urllib3.PoolManager:
    """httpx takes twice the processor's time to read a byte, which made it the limit of a download."""
    options: dict[str, Any] = {"maxsize": 32, "retries": False, "timeout": urllib3.Timeout(connect=2, read=60)}
    if (proxy := getproxies().get(scheme)) and not proxy_bypass(host):
        return urllib3.ProxyManager(proxy, **options)
    return urllib3.PoolManager(**options)
