"""Keeps an API server's tenants in step with their file."""

import asyncio

from vllm_spyre.config.tenants import Tenants, parse_tenants, read_file
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger

logger = get_logger(__name__)

LOOK_EVERY_SECONDS = 1.0


class LiveTenants:
    """Reads the path anew each time and compares bytes, so it follows renames and symbolic links.

    Until `load`, there are no tenants, and so no key works.
    """

    def __init__(self, path: str) -> None:
        self.current = Tenants()
        self._path = path
        # Each is the file's bytes, or why it could not be read.
        self._seen: bytes | str = b""
        self._judged: bytes | str = b""

    def load(self) -> None:
        self._seen = self._judged = data = read_file(self._path)
        self._adopt(data)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_SECONDS)
            await asyncio.to_thread(self.look)

    def look(self) -> None:
        """Half of a file may be valid, so a change counts only once two looks have found it."""
        before, self._seen = self._seen, self._read()
        if self._seen != before or self._seen == self._judged:
            return
        self._judged = self._seen
        try:
            if isinstance(self._seen, str):
                raise ConfigError(self._seen)
            self._adopt(self._seen)
        except ConfigError as error:
            logger.error("%s The last good file stays in force.", error)

    def _read(self) -> bytes | str:
        try:
            return read_file(self._path)
        except ConfigError as error:
            return str(error)

    def _adopt(self, data: bytes) -> None:
        self.current = parse_tenants(data, self._path)
        logger.info("Serving %d tenant(s) from %s.", len(self.current.names), self._path)
        if not self.current.by_digest:
            logger.warning("The tenants file has no keys, so only the open routes will answer.")
