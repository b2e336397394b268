"""Translate the metadataset that NeVA's files hold under `model.energon` into our keys."""

from typing import Any

from nemo_mm.errors import ConfigError

SWITCH = "model.energon.use_energon"
_DATA = "model.energon.data"
_WEIGHTS = "model.data.concat_sampling_probabilities"
_ENTRY_KEYS = ("path", "weight", "split_part", "subflavor", "subflavors")
_WAY_OUT = "Save the metadataset as a YAML file, and name that in model.data.data_path."


def translate(flat: dict[str, Any]) -> None:
    """Change the flat settings in place. As in NeVA, the switch overrides `data_path`."""
    if not flat.pop(SWITCH, None):
        return
    training, validation = (_datasets(flat, split) for split in ("train", "val"))
    for key in [key for key in flat if key.startswith(f"{_DATA}.")]:
        if flat.pop(key) and key.startswith((f"{_DATA}.splits.train.", f"{_DATA}.splits.val.")):
            raise ConfigError(f"{key} is not read from the settings. {_WAY_OUT}")
    if training:
        flat["model.data.data_path"] = list(map(_as_ours, training))
        flat[_WEIGHTS] = [one.get("weight", 1.0) for one in training] if training[1:] else None
    elif not any(flat[key] for key in flat if key.startswith("model.data.data_path")):
        raise ConfigError(
            f"{SWITCH} is set, but {_DATA}.splits.train.datasets has no `path`. Name a prepared "
            "dataset or a metadataset's file there, or in model.data.data_path."
        )
    if validation:
        flat["model.data.val_dataset"] = list(map(_as_ours, validation))


def _datasets(flat: dict[str, Any], split: str) -> list[dict[str, Any]]:
    """Take a split's datasets. NeVA's own file lists one without a path, to be filled in."""
    keys = (f"{_DATA}.splits.{split}.{name}" for name in ("datasets", "blend"))
    if (key := next((key for key in keys if flat.get(key)), None)) is None:
        return []
    entries = flat.pop(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ConfigError(f"{key} must be a list such as [{{path: FOLDER, weight: 1}}].")
    if others := [name for entry in entries for name in entry if name not in _ENTRY_KEYS]:
        raise ConfigError(f"{key}: `{others[0]}` is not read from the settings. {_WAY_OUT}")
    return [entry for entry in entries if entry.get("path")]


def _as_ours(entry: dict[str, Any]) -> dict[str, Any]:
    return {"path": entry["path"], "split": entry.get("split_part")}
