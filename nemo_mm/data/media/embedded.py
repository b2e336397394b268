"""Refer to media that lie inside a data file, so that the index need not hold a copy."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from nemo_mm.errors import JobError
from nemo_mm.utils.files import checksum


class Container(Protocol):
    """Finds and reads the media inside one shard. A source gives it as `DataShard.container`."""

    def find(self, place: Any, content: bytes) -> Any:
        """Return an address for these bytes that JSON can hold, or None to have them copied.

        `place` is that of the `RawRecord` that gave them. One process asks, in the records' order.
        """

    def read(self, address: Any) -> bytes:
        """Return the bytes at an address, in any process. The caller verifies them."""

    def release(self) -> None:
        """Drop what `find` has kept for its next call."""


@dataclass(frozen=True)
class Embedded:
    """Stands for a media file's bytes, which `bytes()` reads. Equal contents compare equal."""

    digest: str
    address: Any = field(compare=False)
    container: Container = field(compare=False)
    shard: str = field(compare=False)

    def __bytes__(self) -> bytes:
        try:
            if checksum(content := self.container.read(self.address)) == self.digest:
                return content
            cause = "its media differ"
        except (OSError, ValueError) as error:
            cause = str(error)
        # This is no bad record, which a run might pass over.
        raise JobError(
            f"{self.shard} has changed since it was indexed ({cause}). Start again once nothing "
            "writes to it."
        )
