"""The data commands' results, in this process."""

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.dataset import open_run_data
from nemo_mm.data.formats.fields import Reading
from nemo_mm.data.formats.recognise import to_conversation
from nemo_mm.data.inspection.check import check_data
from nemo_mm.data.inspection.show import Shown, read_for_showing
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.flops import FlopsModel, batch_limits
from nemo_mm.models.processing import build_processor
from nemo_mm.objectives.base import make_objective


def prepared(path, *overrides):
    model = load_config(["+conf=demo", f"model.data.data_path={path}", *overrides]).model
    return model, build_processor(model, resolve_model(model))


def takes_pairs(model):
    """Under SFT, these helpers judge no objective, so one file may hold all kinds of record."""
    return None if model.objective == "sft" else make_objective(model).sample_format == "pair"


def check(path, *overrides):
    model, processor = prepared(path, *overrides)
    flops = FlopsModel.of(processor.spec, model, processor.vocabulary(model).size)
    limits = batch_limits(model, ParallelDims(), flops)
    return check_data(model, processor, limits, takes_pairs(model))


def show(path, *overrides):
    model, processor = prepared(path, *overrides)
    return [
        item.as_json()
        for item in read_for_showing(model.data, processor, "train", 0, bool(takes_pairs(model)))
        if isinstance(item, Shown)
    ]


def texts(path, *overrides):
    """The rendered records of a file that must have no problem."""
    assert check(path, *overrides)["problems"] == []
    return [line["text"] for line in show(path, *overrides)]


def convert(record, **options):
    """A record's normal form, without a model."""
    return to_conversation(record, Reading(record, DatasetConfig(**options), ReadStats()))[0]


def run_data(path, *overrides):
    return open_run_data(*prepared(path, *overrides))


def only_problem(path, *overrides):
    (problem,) = check(path, *overrides)["problems"]
    return problem


def features_per_image():
    spec = prepared("unused")[1].spec
    return (spec.tower.image_size // spec.tower.patch_dim) ** 2
