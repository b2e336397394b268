"""Check that all ranks have the same data, model and settings.

Nodes read their own files and caches. If those differed, so would the steps.
"""

import hashlib

from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.files import fingerprint


def check_ranks_agree(setup: TrainSetup, runtime: Runtime) -> None:
    """Raise if any rank's setup differs from rank 0's. All ranks call this."""
    corpus, model = setup.data.corpus, setup.config.model
    local_values = {
        "data": corpus.digests(),
        "samples, as when media are missing": hashlib.sha256(corpus.lengths.tobytes()).hexdigest(),
        "tokenizer": setup.processor.tokenizer.fingerprint(),
        "model": [setup.dims, setup.layers, setup.spec.decoder, setup.spec.tower],
        "settings": [setup.schedule, model.seed, model.global_batch_size],
    }
    views = runtime.gather({name: fingerprint(value) for name, value in local_values.items()})
    for name in local_values:
        if other := next(
            (rank for rank, view in enumerate(views) if view[name] != views[0][name]), 0
        ):
            raise JobError(
                f"Rank {other} and rank 0 differ in their {name}. Give every node the same "
                "files, command line and version of nemo_mm."
            )
