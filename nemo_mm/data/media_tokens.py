"""How many features a medium gives, and which tokens hold their places."""

from nemo_mm.config.architecture import Architecture, MediaMarks
from nemo_mm.config.audio_shape import SAMPLES_PER_OUTPUT
from nemo_mm.data.sample import Medium
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import ConfigError

_VIDEO_START, _VIDEO_END = "<extra_id_8>", "<extra_id_9>"


def features_per_frame(architecture: Architecture, height: int, width: int) -> int:
    tower, side = architecture.tower, architecture.projector.merged_side
    assert tower is not None
    rows, columns = (-(-(pixels // tower.patch_dim) // side) for pixels in (height, width))
    return rows * columns + tower.class_token_length * tower.keeps_class_token


def feature_count(architecture: Architecture, medium: Medium) -> int:
    """The one count that both the data and the model go by."""
    if medium.kind == "audio":
        assert architecture.audio is not None
        return max(-(-medium.height // (SAMPLES_PER_OUTPUT * architecture.audio.stack)), 2)
    per_frame = features_per_frame(architecture, medium.height, medium.width)
    lita = architecture.lita
    if medium.kind == "video" and lita:
        return medium.frames + per_frame * (lita.kept_frames if lita.marks_frames else 1)
    return medium.frames * per_frame


def media_tokens(architecture: Architecture) -> list[str]:
    """Those that the tokenizer must have."""
    marks, lita = architecture.marks, architecture.lita
    if not (architecture.tower or architecture.audio):
        return []
    return [marks.patch, *marks.start, *marks.end, *[_VIDEO_START, _VIDEO_END] * bool(lita)]


def media_block(architecture: Architecture, number: int, medium: Medium) -> list[Piece]:
    """What stands in the place of the placeholder of a sample's medium of this number."""
    marks, lita = architecture.marks, architecture.lita

    def kept(*tokens: str) -> list[Piece]:
        return [Piece(token, medium=number) for token in tokens]

    def features(count: int) -> list[Piece]:
        return [Piece(marks.patch, medium=number, repeat=count, overwritten=True)]

    if medium.kind == "video" and lita and lita.marks_frames:
        per_frame = features_per_frame(architecture, medium.height, medium.width)
        inner = [*kept(*marks.start), *features(per_frame), *kept(*marks.end)] * lita.kept_frames
        inner += [*kept(_VIDEO_START), *features(medium.frames), *kept(_VIDEO_END)]
    elif marks.keeps_ends:
        inner = features(feature_count(architecture, medium))
    else:
        return _overwritten_block(marks, number, feature_count(architecture, medium))
    return [*kept(*marks.start), *inner, *kept(*marks.end)] if marks.keeps_ends else inner


def _overwritten_block(marks: MediaMarks, number: int, features: int) -> list[Piece]:
    if (patches := features - len(marks.start) - len(marks.end)) < 0:
        raise ConfigError(
            f"A picture gives {features} feature, too few to overwrite a start and an end "
            "token. Set model.mm_cfg.use_im_start_end=true."
        )
    runs = [
        *((token, 1) for token in marks.start),
        (marks.patch, patches),
        *((token, 1) for token in marks.end),
    ]
    return [Piece(token, medium=number, repeat=count, overwritten=True) for token, count in runs]
