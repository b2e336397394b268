"""Tell which columns the record formats read, so that a reader can recognise a record."""

from collections.abc import Iterable

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.columns import USUAL_NAMES
from nemo_mm.data.formats.fields import column_name


class KnownColumns:
    """Holds the usual column names, and those that a dataset's settings give."""

    def __init__(self, dataset: DatasetConfig) -> None:
        self._by_role = {role: set(names) for role, names in USUAL_NAMES.items()}
        for role, names in self._by_role.items():
            if name := getattr(dataset, role, None):
                names.add(column_name(name))
        self._by_role["rated_videos"] = set(rated_videos.COLUMNS)
        self.names = set().union(*self._by_role.values())

    def roles(self, columns: Iterable[str]) -> set[str]:
        """Return the roles, such as `prompt`, that these columns play."""
        present = set(map(column_name, columns))
        return {role for role, names in self._by_role.items() if names & present}

    def make_a_record(self, columns: Iterable[str]) -> bool:
        """Return whether these columns hold a conversation, a pair or a question and its answer."""
        roles = self.roles(columns)
        is_answered = "response" in roles and bool(roles & {"prompt", "query"})
        return is_answered or bool(roles & {"messages", "chosen"})
