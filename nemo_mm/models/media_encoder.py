"""A micro-batch's media become one list of features, in the order that the collator counted."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.architecture import Architecture
from nemo_mm.data.batches.frame_shares import Frame, share_frames
from nemo_mm.data.media_tokens import feature_count
from nemo_mm.data.sample import Medium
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
        nothing = tower.embeddings.patch_embedding.weight.new_zeros(0, self.projector.input_width)
        if any(medium.kind != "audio" for medium in media):
            if not output:  # else an earlier pass over this micro-batch has left it
                output.update(self._run_tower(batch))
        else:
            nothing = self._encode([], batch).reshape(nothing.shape)
        shape = self._architecture.projector
        return {_NO_MEDIUM: nothing} | {
            at: merge_patches(hidden, media[at].height // tower.shape.patch_dim, shape).flatten(
                0, 1
            )
            for at, hidden in output.items()
        }

    def _run_tower(self, batch: DeviceBatch) -> dict[int, Tensor]:
        """For each medium [frames, patches, width]. Each tensor rank encodes a share of them."""
        media, group = batch.host.media, parallel_state.get_tensor_model_parallel_group()
        shares = share_frames(media, group.size())
        hidden = self._encode(shares[group.rank()], batch)
        if group.size() > 1:
            rows = [sum(self._patches(media[frame.medium]) for frame in own) for own in shares]
            padded = F.pad(hidden, (0, 0, 0, max(rows) - len(hidden)))
            # Its backward pass adds up the ranks' equal gradients; Megatron averages them later.
            parts = tensor_parallel.gather_from_sequence_parallel_region(padded).chunk(len(rows))
            hidden = torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])
        visual = {at: medium for at, medium in enumerate(media) if medium.kind != "audio"}
        parts = hidden.split([medium.frames * self._patches(medium) for medium in visual.values()])
        return {
            at: part.unflatten(0, (medium.frames, -1))
            for (at, medium), part in zip(visual.items(), parts, strict=True)
        }

    def _encode(self, frames: list[Frame], batch: DeviceBatch) -> Tensor:
        """Return the tower's output [patches of all these frames, width], in their order."""
        host, shape = batch.host, self.tower.shape
        weight = self.tower.embeddings.patch_embedding.weight
        if not frames and weight.requires_grad:
            return self.tower(batch.put(np.zeros((1, *shape.crop_size, 3), np.uint8)))[0, :0]
        # Frames that can be stacked go through the tower, or come from the cache, together.
        alike: dict[tuple[int, int, bool], list[Frame]] = defaultdict(list)
        for frame in frames:
            medium = host.media[frame.medium]
            alike[medium.height, medium.width, frame.medium in host.cached].append(frame)
        outputs: dict[Frame, Tensor] = {}
        for (*_, is_cached), members in alike.items():
            source = host.cached if is_cached else host.pixels
            stacked = batch.put(np.stack([source[at][number] for at, number in members]))
            # The cache holds bytes, since NumPy has no bf16.
            hidden = stacked.view(weight.dtype) if is_cached else self.tower(stacked)
            outputs.update(zip(members, hidden.unbind(), strict=True))
        return torch.cat([weight.new_zeros(0, shape.hidden_size), *(outputs[f] for f in frames)])

    def _patches(self, medium: Medium) -> int:
        """Count the tower's outputs for one frame."""
        shape = self.tower.shape
        patches = (medium.height // shape.patch_dim) * (medium.width // shape.patch_dim)
        return patches + (shape.class_token_length if shape.keeps_class_token else 0)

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
