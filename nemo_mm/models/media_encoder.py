"""A micro-batch's media become one list of features, in the order that the collator counted."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.architecture import Architecture
from nemo_mm.data.media_tokens import feature_count
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.models.audio_tower import AudioTower
from nemo_mm.models.projectors import Projector, merge_patches, pool_video
from nemo_mm.models.towers import Tower

_NO_MEDIUM = -1


class MediaEncoder(nn.Module):
    """Every trained parameter takes part in every micro-batch, if only with no rows.

    Overlapped reduction needs each rank to finish the same gradients in the same order.
    """

    def __init__(self, architecture: Architecture, device: torch.device, recompute: bool) -> None:
        super().__init__()
        self._architecture, width = architecture, architecture.decoder.hidden_size
        if tower := architecture.tower:
            self.tower = Tower(tower, device, recompute)
            self.projector = Projector(architecture.projector, tower.hidden_size, width)
        if audio := architecture.audio:
            self.audio_tower = AudioTower(audio, device, recompute)
            self.audio_projector = Projector(
                architecture.audio_projector, audio.hidden_size * audio.stack, width
            )

    def forward(self, batch: DeviceBatch) -> Tensor:
        """[features, width]"""
        architecture, media = self._architecture, batch.host.media
        seen = _project(self.projector, self._see(batch)) if architecture.tower else {}
        heard = _project(self.audio_projector, self._hear(batch)) if architecture.audio else {}
        features = [side.pop(_NO_MEDIUM) for side in (seen, heard) if side]
        for at, medium in enumerate(media):
            own = (heard if medium.kind == "audio" else seen)[at]
            if medium.kind == "video" and architecture.lita:
                own = pool_video(own.unflatten(0, (medium.frames, -1)), architecture.lita)
            slots = feature_count(architecture, medium)
            assert len(own) == slots, f"{len(own)} features for {slots} slots"
            features.append(own)
        return torch.cat(features)

    def _see(self, batch: DeviceBatch) -> dict[int, Tensor]:
        """For each picture or video [cells, the projector's input]."""
        tower, media = self.tower, batch.host.media
        is_trained = tower.embeddings.patch_embedding.weight.requires_grad
        output = {} if is_trained or batch.tower_output is None else batch.tower_output
        by_size = defaultdict(list)
        for at, medium in enumerate(media):
            if medium.kind != "audio" and at not in output:
                by_size[medium.height, medium.width].append(at)
        for members in by_size.values():
            hidden = self._run_tower(members, batch, is_shared=not is_trained)
            output.update(
                zip(members, hidden.split([media[at].frames for at in members]), strict=True)
            )
        nothing = tower.embeddings.patch_embedding.weight.new_zeros(0, self.projector.input_width)
        if is_trained and not output:
            blank = batch.put(np.zeros((1, *tower.shape.crop_size, 3), np.uint8))
            nothing = tower(blank)[:0].reshape(nothing.shape)
        shape = self._architecture.projector
        return {_NO_MEDIUM: nothing} | {
            at: merge_patches(hidden, media[at].height // tower.shape.patch_dim, shape).flatten(
                0, 1
            )
            for at, hidden in output.items()
        }

    def _run_tower(self, members: list[int], batch: DeviceBatch, is_shared: bool) -> Tensor:
        """[frames, patches, width]. If shared, each tensor rank takes a part of the frames."""
        host, shape = batch.host, self.tower.shape
        group = parallel_state.get_tensor_model_parallel_group()
        ranks, rank = (group.size(), group.rank()) if is_shared else (1, 0)
        frames = [(at, frame) for at in members for frame in range(host.media[at].frames)]
        count = -(-len(frames) // ranks)
        own = frames[rank * count : (rank + 1) * count]
        fresh = [row for row, (at, _) in enumerate(own) if at not in host.cached]
        cached = [row for row, (at, _) in enumerate(own) if at in host.cached]
        first = host.media[members[0]]
        patches = (first.height // shape.patch_dim) * (first.width // shape.patch_dim)
        patches += shape.class_token_length * shape.keeps_class_token
        hidden = self.tower.embeddings.patch_embedding.weight.new_zeros(
            count, patches, shape.hidden_size
        )
        if fresh:
            pixels = np.stack([host.pixels[at][frame] for at, frame in (own[row] for row in fresh)])
            hidden.index_copy_(0, batch.put(np.array(fresh)), self.tower(batch.put(pixels)))
        if cached:  # as bytes, since NumPy has no bf16
            stored = np.stack(
                [host.cached[at][frame] for at, frame in (own[row] for row in cached)]
            )
            hidden.index_copy_(0, batch.put(np.array(cached)), batch.put(stored).view(hidden.dtype))
        if ranks > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        return hidden[: len(frames)]

    def _hear(self, batch: DeviceBatch) -> dict[int, Tensor]:
        """For each sound [features, the projector's input]. The silence after it is left out."""
        tower, media, width = self.audio_tower, batch.host.media, self.audio_projector.input_width
        sounds = [at for at, medium in enumerate(media) if medium.kind == "audio"]
        found = {_NO_MEDIUM: tower.conv1.weight.new_zeros(0, width)}
        if not sounds:
            if tower.conv1.weight.requires_grad:
                found[_NO_MEDIUM] = tower(batch.put(np.zeros((1, 640), np.float32)))[:0].reshape(
                    0, width
                )
            return found
        hidden = tower(batch.put(np.concatenate([batch.host.pixels[at] for at in sounds])))
        for at, windows in zip(
            sounds, hidden.split([media[at].frames for at in sounds]), strict=True
        ):
            rows = feature_count(self._architecture, media[at]) * tower.shape.stack
            outputs = windows.flatten(0, 1)
            found[at] = F.pad(outputs, (0, 0, 0, rows - len(outputs))).reshape(-1, width)
        return found


def _project(projector: Projector, inputs: dict[int, Tensor]) -> dict[int, Tensor]:
    outputs = projector(torch.cat(list(inputs.values()))).split(
        [len(rows) for rows in inputs.values()]
    )
    return dict(zip(inputs, outputs, strict=True))
