"""Tell which columns the record formats read, so that a reader can recognise a record."""

from collections.abc import Iterable

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.columns import RARE_NAMES, USUAL_NAMES
from nemo_mm.data.formats.fields import column_name
from nemo_mm.data.formats.media_fields import NUMBERED_IMAGE, OTHER_MEDIA_COLUMN


class KnownColumns:
    """Holds the names of columns: the usual ones, those in a dataset's settings, and rare ones.

    A rare name such as `user` also serves other ends, so it is weaker evidence of a record.
    """

    def __init__(self, dataset: DatasetConfig) -> None:
        self._usual = {name: role for role, names in USUAL_NAMES.items() for name in names}
        self._usual |= dict.fromkeys(rated_videos.COLUMNS, "rated_videos")
        for role in USUAL_NAMES:
            if name := getattr(dataset, role):
                self._usual[column_name(name)] = role
        self._rare = {name: role for role, names in RARE_NAMES.items() for name in names}

    def role(self, column: str, rare: bool = True) -> str | None:
        """Return the role that a column plays, such as `prompt`."""
        name = column_name(column)
        if name in self._usual or not rare:
            return self._usual.get(name)
        is_media = OTHER_MEDIA_COLUMN.fullmatch(name) or NUMBERED_IMAGE.fullmatch(name)
        return "images" if is_media else self._rare.get(name)

    def roles(self, columns: Iterable[str], rare: bool = True) -> set[str]:
        return {role for column in columns if (role := self.role(column, rare))}

    def make_a_record(self, columns: Iterable[str], rare: bool = True) -> bool:
        """Return whether these columns hold a conversation, a pair, or something and its answer."""
        roles = self.roles(columns, rare)
        is_answered = "response" in roles and bool(roles & {"prompt", "query", "images", "videos"})
        return is_answered or bool(roles & {"messages", "chosen"})
