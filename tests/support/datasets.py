"""The data commands' results, in this process."""

from nemo_mm.config import load_config
from nemo_mm.config.describe import describe_model
from nemo_mm.config.layout import Layout
from nemo_mm.data.dataset import open_run_data
from nemo_mm.data.inspection.check import check_data
from nemo_mm.data.inspection.show import Shown, read_for_showing
from nemo_mm.data.processor import Processor


def prepared(path, *overrides):
    model = load_config(["+conf=demo", f"model.data.data_path={path}", *overrides]).model
    return model, Processor.from_config(model, describe_model(model))


def check(path, *overrides):
    return check_data(*prepared(path, *overrides), Layout())


def show(path, *overrides):
    model, processor = prepared(path, *overrides)
    return [
        item.as_json()
        for item in read_for_showing(model.data, processor, "train")
        if isinstance(item, Shown)
    ]


def texts(path, *overrides):
    """The rendered records of a file that must have no problem."""
    assert check(path, *overrides)["problems"] == []
    return [line["text"] for line in show(path, *overrides)]


def run_data(path, *overrides):
    return open_run_data(*prepared(path, *overrides))


def only_problem(path, *overrides):
    (problem,) = check(path, *overrides)["problems"]
    return problem


def features_per_picture():
    architecture = prepared("unused")[1].architecture
    return (architecture.tower.image_size // architecture.tower.patch_dim) ** 2
