"""Nodes read their own files and caches. If those differed, so would the steps."""

import hashlib

from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.files import fingerprint
from nemo_mm.training.job import Job


def check_ranks_agree(job: Job, runtime: Runtime) -> None:
    corpus, model = job.data.corpus, job.config.model
    own = {
        "data": [part.digest for part in corpus.parts],
        "samples, as when media are missing": hashlib.sha256(corpus.lengths.tobytes()).hexdigest(),
        "tokenizer": job.processor.tokenizer.fingerprint(),
        "model": [job.layout, job.layers, job.architecture.decoder, job.architecture.tower],
        "settings": [job.schedule, model.seed, model.global_batch_size],
    }
    views = runtime.gather({name: fingerprint(value) for name, value in own.items()})
    for name in own:
        if other := next(
            (rank for rank, view in enumerate(views) if view[name] != views[0][name]), 0
        ):
            raise JobError(
                f"Rank {other} and rank 0 differ in their {name}. Give every node the same "
                "files, command line and version of nemo_mm."
            )
