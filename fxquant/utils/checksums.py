"""One digest of named tensors and a text, which does not depend on devices or on layout in memory."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def checksum(tensors: Iterable[tuple[str, Tensor]], text: str = "") -> str:
    """Return the SHA-256 of ``text`` and of the name, type, shape and bytes of each tensor, in the order of names."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        plain = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
        if plain.numel():
            flat = plain.cpu().resolve_conj().reshape(-1).contiguous()
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()
