"""Resolve a frozen model that runs beside the trained one. This reads no weights."""

from dataclasses import replace
from pathlib import Path

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError, UserError, WeightsError
from nemo_mm.objectives.base import make_objective

_BUILT_IN = {"builtin:demo": str(Path(__file__).parents[1] / "demo_teacher")}


def resolve_second_model(settings: ModelConfig, key: str) -> ModelSpec:
    """Resolve `ModelConfig.for_second_model`'s settings. Errors name `key`, which the user set."""
    location = settings.restore_from_path or ""
    try:
        return resolve_model(replace(settings, restore_from_path=_BUILT_IN.get(location, location)))
    except UserError as error:
        message = str(error).replace("model.restore_from_path", key)
        kind = WeightsError if isinstance(error, WeightsError) else ConfigError
        raise kind(message if key in message else f"{key}={location}: {message}") from error


def resolve_teacher(model: ModelConfig) -> ModelSpec | None:
    """Return the spec of the teacher, if the objective has one."""
    if (teacher := make_objective(model).teacher) is None:
        return None
    return resolve_second_model(model.for_second_model(teacher.model), teacher.key)


def check_shared_layout(name: str, spec: ModelSpec, dims: ParallelDims) -> None:
    """Refuse a layout of the policy that does not fit the model which messages call `name`."""
    dims = dims.for_decoder(spec.decoder)
    try:
        fitted = dims.fitted_to(spec.decoder, None)
    except ConfigError as error:
        raise ConfigError(f"{name} runs under the policy's layout: {error}") from error
    if fitted != dims:
        raise ConfigError(f"{name} has experts, so set model.sequence_parallel=true.")
