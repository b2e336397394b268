"""Imported once by the process that the test ranks are forked from."""

import gc
import os
import warnings

os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

with warnings.catch_warnings(action="ignore"):
    import torch.utils.tensorboard  # noqa: F401
    import transformers.models.clip.modeling_clip
    import transformers.models.siglip.modeling_siglip  # noqa: F401
    from PIL import Image
    from transformers import AutoModel, AutoProcessor, AutoTokenizer  # noqa: F401

    import nemo_mm.checkpoint.export
    import nemo_mm.cli
    import nemo_mm.evaluation.report
    import nemo_mm.inference.answering
    import nemo_mm.inference.question_files
    import nemo_mm.training.run
    import nemo_mm.training.session  # noqa: F401
    from nemo_mm.config import load_config
    from nemo_mm.data.index.code_key import _SOURCES, code_key
    from nemo_mm.data.sources.base import SOURCES
    from nemo_mm.engine import cpu_stand_in
    from nemo_mm.models.family import FAMILIES
    from nemo_mm.objectives.base import OBJECTIVES
    from nemo_mm.utils.source_code import statements

    cpu_stand_in.import_megatron()
    # Each rank would else spend a fifth of a short run on these.
    load_config(["+conf=demo", "trainer.accelerator=cpu"]), Image.init()
    len(FAMILIES), len(OBJECTIVES), len(SOURCES), code_key()
    list(map(statements, _SOURCES.values()))

gc.freeze()  # else each rank's first collection would copy the whole heap
