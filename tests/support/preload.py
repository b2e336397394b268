"""Imported once by the process that the test ranks are forked from."""

import gc
import os
import warnings

os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

with warnings.catch_warnings(action="ignore"):
    import torch.utils.tensorboard  # noqa: F401
    import transformers.models.clip.modeling_clip
    import transformers.models.siglip.modeling_siglip  # noqa: F401
    from transformers import AutoModel, AutoTokenizer  # noqa: F401

    import nemo_mm.training.run
    import nemo_mm.training.session  # noqa: F401
    from nemo_mm.engine import cpu_stand_in

    cpu_stand_in.import_megatron()

gc.freeze()  # else each rank's first collection would copy the whole heap
