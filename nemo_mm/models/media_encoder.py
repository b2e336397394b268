"""Turn a micro-batch's media into one list of features, in the order that the collator counted."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.batches.frame_shares import Frame, count_frames, share_frames
from nemo_mm.data.sample import MediaItem
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.adapters import build_encoder
from nemo_mm.models.encoders.whisper import AudioEncoder
from nemo_mm.models.family import PublishedEncoder, VisionEncoder


class MediaEncoder(nn.Module):
    """This runs a family's encoder under tensor and context parallelism, with the feature cache.

    Every trained parameter takes part in every micro-batch, if only with no features: overlapped
    reduction needs each rank to finish the same gradients in the same order.
    """

    def __init__(
        self, spec: ModelSpec, device: torch.device, recompute: bool, dropout: float
    ) -> None:
        super().__init__()
        with device:
            self.vision = build_encoder(spec, recompute, dropout) if spec.tower else None
            self.audio = AudioEncoder(spec, recompute) if spec.audio else None
        self._dummy = MediaItem("image", None, 1, *(spec.tower.crop_size if spec.tower else ()))

    def forward(self, batch: DeviceBatch) -> Tensor:
        """Return the features [features of all media, hidden size]."""
        media, counts = batch.host.media, batch.host.media_features
        visual_indices = [at for at, item in enumerate(media) if item.kind != "audio"]
        audio_indices = [at for at, item in enumerate(media) if item.kind == "audio"]
        outputs: list[tuple[list[int], Tensor]] = []
        if self.vision is not None:
            outputs.append(
                (visual_indices, self._encode_images(self.vision, visual_indices, batch))
            )
        if self.audio is not None:
            clips = [batch.put(np.asarray(batch.host.pixels[at])) for at in audio_indices]
            outputs.append((audio_indices, self.audio(clips, [counts[at] for at in audio_indices])))
        by_item: dict[int, Tensor] = {}
        for indices, features in outputs:
            sizes = [counts[at] for at in indices]
            if len(features) != sum(sizes):
                raise ConfigError(
                    f"The encoder gave {len(features)} features for {sum(sizes)} placeholder "
                    "tokens. A family's `layout` and its encoder must count alike."
                )
            by_item.update(zip(indices, features.split(sizes) if sizes else (), strict=True))
        unused = [features for indices, features in outputs if not indices]
        return torch.cat([*unused, *(by_item[at] for at in range(len(media)))])

    @property
    def tower_trains(self) -> bool:
        return self.vision is not None and _trains(self.vision)

    def tower_output(self, batch: DeviceBatch) -> dict[int, Tensor]:
        """Run the tower alone, and return what `DeviceBatch.tower_output` takes."""
        indices = [at for at, item in enumerate(batch.host.media) if item.kind != "audio"]
        return self._run_tower(self.vision, indices, batch) if self.vision and indices else {}

    def encode_frames(self, frames: list[Frame], batch: DeviceBatch) -> Tensor:
        """Return the tower's output [patches of all these frames, width], in their order."""
        assert self.vision is not None
        if isinstance(self.vision, PublishedEncoder):
            return _encode_items(self.vision, [at for at, _ in frames], batch)
        return self._encode_share(self.vision, frames, batch)

    def count_patches(self, frames: list[Frame], batch: DeviceBatch) -> int:
        assert self.vision is not None
        return sum(self.vision.output_shape(batch.host.media[at])[0] for at, _ in frames)

    def _encode_images(
        self, encoder: VisionEncoder, indices: list[int], batch: DeviceBatch
    ) -> Tensor:
        if not indices and isinstance(encoder, PublishedEncoder):
            hidden, item = _encode_blank(encoder, batch)
            return encoder.project([hidden[None]], [item])[:0]
        if not indices:
            return encoder.project([self._no_frames(encoder, batch)], [self._dummy])
        encoded = batch.tower_output
        if not encoded:  # else an earlier pass has left a frozen tower's output there
            encoded = self._run_tower(encoder, indices, batch)
            if batch.tower_output is not None and not _trains(encoder):
                batch.tower_output.update(encoded)
        return encoder.project(
            [encoded[at] for at in indices], [batch.host.media[at] for at in indices]
        )

    def _run_tower(
        self, encoder: VisionEncoder, indices: list[int], batch: DeviceBatch
    ) -> dict[int, Tensor]:
        """Return [frames, patches, width] for each item.

        Each tensor and context rank encodes a share, wherever the features' tokens lie.
        """
        media, group = batch.host.media, parallel_state.get_tensor_and_context_parallel_group()
        patches = {at: encoder.output_shape(media[at])[0] for at in indices}
        shares = share_frames(media, group.size())
        if batch.tower_share:
            hidden = torch.cat([x.to(batch.device, non_blocking=True) for x in batch.tower_share])
        else:
            hidden = self.encode_frames(shares[group.rank()], batch)
        if group.size() > 1:
            sizes = [self.count_patches(share, batch) for share in shares]
            padded = F.pad(hidden, (0, 0, 0, max(sizes) - len(hidden)))
            # Its backward pass sums the context ranks' terms. It also sums the tensor ranks' equal
            # gradients, which Megatron averages later.
            gathered = tensor_parallel.gather_from_sequence_parallel_region(padded, group=group)
            parts = gathered.chunk(len(sizes))
            hidden = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        parts = hidden.split([count_frames(media[at]) * patches[at] for at in indices])
        return {
            at: part.unflatten(0, (-1, patches[at]))
            for at, part in zip(indices, parts, strict=True)
        }

    def _encode_share(
        self, encoder: VisionEncoder, frames: list[Frame], batch: DeviceBatch
    ) -> Tensor:
        if not frames:
            return self._no_frames(encoder, batch).flatten(0, 1)
        host = batch.host
        # Frames that can be stacked go through the tower, or come from the cache, together.
        alike: dict[tuple[int, int, bool], list[Frame]] = defaultdict(list)
        for frame in frames:
            item = host.media[frame.media_index]
            alike[item.height, item.width, frame.media_index in host.cached].append(frame)
        outputs: dict[Frame, Tensor] = {}
        for (*_, is_cached), members in alike.items():
            source: Any = host.cached if is_cached else host.pixels
            stacked = batch.put(np.stack([source[at][number] for at, number in members]))
            # The cache holds bytes, since NumPy has no bf16.
            hidden = stacked.view(_weight(encoder).dtype) if is_cached else encoder.encode(stacked)
            outputs.update(zip(members, hidden.unbind(), strict=True))
        return torch.cat([outputs[frame] for frame in frames])

    def _no_frames(self, encoder: VisionEncoder, batch: DeviceBatch) -> Tensor:
        """Return an empty output [0, patches, width], through which a trained tower gets zeros."""
        dummy, weight = self._dummy, _weight(encoder)
        if not _trains(encoder):
            return weight.new_zeros(0, *encoder.output_shape(dummy))
        return encoder.encode(batch.put(np.zeros((1, dummy.height, dummy.width, 3), np.uint8)))[:0]


def _encode_items(encoder: PublishedEncoder, indices: list[int], batch: DeviceBatch) -> Tensor:
    """Return the tower's output [patches of all these items, width], from one call or the cache."""
    if not indices:
        return _encode_blank(encoder, batch)[0][:0]
    host, dtype = batch.host, _weight(encoder).dtype
    outputs = {at: batch.put(host.cached[at]).view(dtype)[0] for at in indices if at in host.cached}
    if fresh := [at for at in indices if at not in outputs]:
        items, inputs = [host.media[at] for at in fresh], list[Any](host.pixels[at] for at in fresh)
        hidden = encoder.encode_items(inputs, items, batch.put)
        if not outputs:
            return hidden
        outputs.update(zip(fresh, hidden.split([item.patches for item in items]), strict=True))
    return torch.cat([outputs[at] for at in indices])


def _encode_blank(encoder: PublishedEncoder, batch: DeviceBatch) -> tuple[Tensor, MediaItem]:
    inputs, item = encoder.blank()
    if not _trains(encoder):
        return _weight(encoder).new_zeros(encoder.output_shape(item)), item
    return encoder.encode_items([inputs], [item], batch.put), item


def _weight(encoder: VisionEncoder) -> Tensor:
    """Return any weight of the tower. All have the same type."""
    return next(encoder.tower.parameters())


def _trains(encoder: VisionEncoder) -> bool:
    """Return whether the tower trains, or adapters on it do."""
    return any(weight.requires_grad for weight in encoder.tower.parameters())
