"""Fetches a request's media only from public addresses, and from hosts that the operator allows.

Each image is then read as a viewer shows it.
"""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import aiohttp
from PIL import Image, UnidentifiedImageError
from vllm.connections import HTTPConnection, MediaFetchDeadlineExceededError
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.image import convert_image_mode, normalize_image, open_image
from vllm.multimodal.media import (
    ImageMediaIO,
    MediaConnector,
    MediaWithBytes,
)

from vllm_spyre.frontend.addresses import is_public
from vllm_spyre.frontend.caller import within_tenant
from vllm_spyre.frontend.images import refuse_several_pages, to_srgb
from vllm_spyre.frontend.request_budget import current_salt

MAX_SIDE = 2**20  # Pillow takes 8 more bytes for each row, which the limits on pixels leave out


class PublicMediaConnector(MediaConnector):
    """vLLM makes one for each request."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allowed = frozenset(map(_bare, self.allowed_media_domains))
        self._salt = within_tenant(current_salt())
        self.connection = _shared_connection(self._allowed)

    def _assert_url_in_allowed_media_domains(self, url_spec: Any) -> None:
        """As vLLM does, but the refusal names the flag and keeps the list to itself."""
        if self._allowed and _bare(url_spec.hostname or "") not in self._allowed:
            raise VLLMValidationError(
                "Media is fetched only from the hosts in --allowed-media-domains, and this URL "
                "names another. Send the file as a data: URL."
            )

    def _media_cache_path(self, url: str) -> Path:
        """Under VLLM_MEDIA_CACHE, each salt has its own downloads."""
        path: Path = super()._media_cache_path(f"{self._salt!r} {url}")
        return path

    def _image_io(self, image_mode: str | None = "RGB") -> ImageMediaIO:
        options = {"image_mode": image_mode} | self.media_io_kwargs.get("image", {})
        return _ImageReader(**options, decoded_budget=self.decoded_budget)


class _ImageReader(ImageMediaIO):
    """vLLM checks the limits on pixels and decodes, and changes the mode only after `to_srgb`."""

    def __init__(self, image_mode: str | None, **options: Any) -> None:
        super().__init__(None, **options)
        self._mode = image_mode

    def load_bytes(self, data: bytes) -> MediaWithBytes:
        try:
            file = open_image(BytesIO(data))  # which reads only its header
        except UnidentifiedImageError:
            raise ValueError(
                "The file is not an image that can be read. HEIC, PDF and SVG are not: convert "
                "them to PNG or JPEG, with one image for each page."
            ) from None
        except Exception as error:  # of any type
            raise ValueError(f"Failed to load image: {error}") from error
        if max(file.size) > MAX_SIDE:
            raise ValueError(f"An image's side may have {MAX_SIDE} pixels at most. Split it.")
        refuse_several_pages(file)
        image = to_srgb(super().load_bytes(data).media, file)
        background = self.rgba_background_color
        if self._mode:
            image = convert_image_mode(image, self._mode, background)
        return MediaWithBytes(image, data, {"mode": self._mode, "background": background})


def as_shown(images: Any) -> Any:
    """The images of a prompt. Those that LLM(...) gets from its caller have passed no connector."""
    if isinstance(images, list | tuple):
        return [as_shown(image) for image in images]
    if not isinstance(images, Image.Image):
        return images
    images.load()  # or vLLM would hide what is wrong with the file
    upright = normalize_image(images)
    refuse_several_pages(images)
    return to_srgb(upright, images)


class _Connection(HTTPConnection):
    def __init__(self, allowed: frozenset[str]) -> None:
        super().__init__()
        self._allowed = allowed
        self._session: aiohttp.ClientSession | None = None

    async def get_async_client(self) -> aiohttp.ClientSession:
        # All clients share the session, so it keeps no cookies.
        self._session = self._session or aiohttp.ClientSession(
            trust_env=True, middlewares=[self._send], cookie_jar=aiohttp.DummyCookieJar()
        )
        return self._session

    def get_bytes(self, url: str, *, deadline: float | None = None, **options: Any) -> bytes:
        """LLM(...) fetches through the same client as the server, so that there is one guard."""

        async def fetch() -> bytes:
            connection = _Connection(self._allowed)  # a session belongs to one event loop
            limit = asyncio.timeout(deadline and deadline - time.monotonic())
            try:
                async with await connection.get_async_client(), limit:
                    return bytes(await connection.async_get_bytes(url, **options))
            except TimeoutError:
                raise MediaFetchDeadlineExceededError("It took too long.") from None

        with ThreadPoolExecutor(1) as thread:  # the caller's may be running a loop already
            return thread.submit(asyncio.run, fetch()).result()

    async def _send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Runs for the URL and for each redirect.

        The request goes to an address that was checked, and keeps its Host header. So neither
        aiohttp nor a proxy looks the name up again, and gets another answer.
        """
        url, host = request.url, request.url.raw_host or ""
        if _bare(host) in self._allowed:
            return await send(request)
        *others, last = await _public_addresses(host)
        if url.scheme == "https":
            request.server_hostname = host.rstrip(".")  # for the certificate
        for address in others:
            request.url = url.with_host(address)
            with suppress(aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError):
                return await send(request)
        request.url = url.with_host(last)
        return await send(request)


@cache
def _shared_connection(allowed: frozenset[str]) -> _Connection:
    return _Connection(allowed)


async def _public_addresses(host: str) -> list[str]:
    """An unknown name gets the same refusal as a private one, so neither can be told apart."""
    addresses = []
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in found]
    if not addresses or not all(map(is_public, addresses)):
        raise VLLMValidationError(
            "A media URL, or its redirect, names a host that has no public address. Send the file "
            "as a data: URL, or have the operator list the host in --allowed-media-domains."
        )
    return addresses


def _bare(host: str) -> str:
    return host.strip("[]").lower()
