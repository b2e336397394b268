"""How many features a medium gives, and which tokens hold their places."""

from dataclasses import dataclass

from nemo_mm.config.architecture import Architecture
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import ConfigError


def features_per_frame(architecture: Architecture, height: int, width: int) -> int:
    """The one count that both the data and the model go by."""
    tower, side = architecture.tower, architecture.projector.merged_side
    assert tower is not None
    rows, columns = (-(-(pixels // tower.patch_dim) // side) for pixels in (height, width))
    return rows * columns + tower.class_token_length * tower.keeps_class_token


@dataclass(frozen=True, kw_only=True)
class MediaTokens:
    patch: str = "<extra_id_3>"
    start: tuple[str, ...] = ("<extra_id_4>",)
    end: tuple[str, ...] = ("<extra_id_5>",)
    keeps_ends: bool = False
    """If false, features overwrite the start and end tokens too."""

    @classmethod
    def of_neva(cls, model_type: str | None, use_im_start_end: bool) -> "MediaTokens":
        if model_type != "llama_3":
            return cls(keeps_ends=use_im_start_end)
        patch, start, end = (f"<|reserved_special_token_{number}|>" for number in (3, 4, 5))
        return cls(patch=patch, start=(start,), end=(end,), keeps_ends=use_im_start_end)

    def all(self) -> list[str]:
        return [self.patch, *self.start, *self.end]

    def block(self, medium: int, features: int) -> list[Piece]:
        patches = features - (0 if self.keeps_ends else len(self.start) + len(self.end))
        if patches < 0:
            raise ConfigError(
                f"A picture gives {features} feature, too few to overwrite a start and an end "
                "token. Set model.mm_cfg.use_im_start_end=true."
            )
        start, end = (
            [Piece(token, medium=medium, overwritten=not self.keeps_ends) for token in tokens]
            for tokens in (self.start, self.end)
        )
        return [*start, Piece(self.patch, medium=medium, repeat=patches, overwritten=True), *end]
