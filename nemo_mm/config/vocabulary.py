"""The tokens that the model knows, once ours are added."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    multiple: int = 128
    """Each tensor rank's rows are padded to a multiple of this."""
    trained_ids: tuple[int, ...] = ()
    """New tokens whose rows train although the rest is frozen. Their changes are kept apart."""

    def rows_per_rank(self, ranks: int) -> int:
        return -(-self.size // (self.multiple * ranks)) * self.multiple
