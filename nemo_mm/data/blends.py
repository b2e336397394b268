"""Replace Energon's metadatasets in the settings by their datasets and those datasets' weights."""

from dataclasses import replace

from nemo_mm.config.data_schema import DataConfig, DatasetConfig, Datasets
from nemo_mm.config.schema import Config
from nemo_mm.data.remote.paths import as_path
from nemo_mm.data.sources.base import SOURCES
from nemo_mm.data.sources.energon import files_of
from nemo_mm.data.sources.energon_blends import Member, is_metadataset, members_of
from nemo_mm.errors import ConfigError, DataError


def with_flat_blends(config: Config) -> Config:
    data = flatten_blends(config.model.data)
    return replace(config, model=replace(config.model, data=data))


def flatten_blends(data: DataConfig) -> DataConfig:
    """Return the settings as if each metadataset's members had been listed in them."""
    training = [(entry, _members(entry, "train")) for entry in _entries(data.data_path)]
    if any(members for _, members in training):
        weights = _weights(training, data.concat_sampling_probabilities)
        data = replace(data, data_path=_flat(training), concat_sampling_probabilities=weights)
    validation = [(one, _members(one, "validation")) for one in _entries(data.val_dataset)]
    if any(members for _, members in validation):
        data = replace(data, val_dataset=_flat(validation))
    return data


def _entries(datasets: Datasets) -> list[DatasetConfig]:
    """Return the datasets as groups, without the settings that they would inherit."""
    return DataConfig(data_path=datasets).training_sets()


def _members(entry: DatasetConfig, split: str) -> list[Member]:
    if entry.subset or not entry.path.lower().endswith((".yaml", ".yml")):
        return []
    if any(SOURCES[name]().claims(entry.path) for name in SOURCES.registered):
        return []
    path = as_path(entry.path)
    return members_of(path, entry.split or split) if is_metadataset(path) else []


def _flat(groups: list[tuple[DatasetConfig, list[Member]]]) -> list[str | DatasetConfig]:
    flat: list[str | DatasetConfig] = []
    for entry, members in groups:
        flat += [_entry_for(member, at, entry) for at, member in enumerate(members)] or [entry]
    return flat


def _entry_for(member: Member, number: int, entry: DatasetConfig) -> DatasetConfig:
    name = "_".join(filter(None, [entry.name, member.path.name.partition(".")[0]])) or None
    # The settings have no words for these, so the metadataset is asked again.
    if member.is_cut or member.dataset_config or member.split_config:
        return replace(entry, name=name, subset=str(number))
    return replace(entry, name=name, path=str(member.path), split=member.split)


def _weights(
    groups: list[tuple[DatasetConfig, list[Member]]], given: list[float] | None
) -> list[float] | None:
    if given is None:
        blends = [entry.path for entry, members in groups if _is_weighted(members)]
        if not blends:
            return None
        if len(groups) > 1:
            raise ConfigError(
                f"{blends[0]} weighs its datasets, so the others in model.data.data_path need "
                "weights too. Set model.data.concat_sampling_probabilities, with one for each path."
            )
    return [
        weight * share
        for weight, (entry, members) in zip(given or [1.0], groups, strict=True)
        for share in _shares(members, entry)
    ]


def _is_weighted(members: list[Member]) -> bool:
    return len(members) > 1 and any(one.weight or one.repetitions != 1 for one in members)


def _shares(members: list[Member], entry: DatasetConfig) -> list[float]:
    if len(members) < 2:
        return [1.0]
    weights = [
        member.repetitions * _size(member, entry) if member.weight is None else member.weight
        for member in members
    ]
    if not sum(weights):
        raise DataError(f"{entry.path}: the repetitions of a blend are all 0.")
    return [weight / sum(weights) for weight in weights]


def _size(member: Member, entry: DatasetConfig) -> int:
    counts = [file.samples for file in files_of(member, entry)]
    if None in counts:
        raise DataError(
            f"{entry.path} weighs {member.path} by its size, which no .info.json gives. "
            "Run `energon prepare` on it, or use a `blend` with weights."
        )
    return sum(filter(None, counts))
