"""F.dropout, tanh and F.scaled_dot_product_attention, made faster on a CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LOGIT_CAP = 30.0
_BYTE_VALUES = 256
_QUERY_BAND = 256  # tokens


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    # A CPU draws random numbers one at a time, so use all 8 bytes of a draw. That rounds p to 256ths.
    draws = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 7) // 8,))
    noise = draws.view(torch.uint8)[: x.numel()].view(x.shape).type_as(x)
    cut = min(round(_BYTE_VALUES * p), _BYTE_VALUES - 1)
    keep = (noise - (cut - 1)).clamp_(0, 1)  # noise >= cut; bool masks vectorize badly
    return x * keep * (_BYTE_VALUES / (_BYTE_VALUES - cut))


def soft_cap(x: Tensor) -> Tensor:
    """LOGIT_CAP * tanh(x / LOGIT_CAP), through the sigmoid, which a CPU computes three times faster."""
    return 2 * LOGIT_CAP * torch.sigmoid(x * (2 / LOGIT_CAP)) - LOGIT_CAP


def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """Causal attention over (B, heads, T, head size), dropping a share p of the weights."""
    if q.device.type == "cuda":
        return F.scaled_dot_product_attention(q.type_as(v), k.type_as(v), v, dropout_p=p, is_causal=True)
    compiled_bf16 = v.dtype == torch.bfloat16 and torch.compiler.is_compiling()
    if p > 0 or compiled_bf16:  # only CUDA fuses dropout, and compiled bf16 matmuls beat the fused kernel
        return _attend_in_bands(q, k, v, p)
    with torch.autocast("cpu", enabled=False):  # the fused CPU kernel's backward is slow in bf16
        return F.scaled_dot_product_attention(q, k, v.type_as(q), is_causal=True)


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """The same from plain matmuls. Taking the queries in bands skips most of the masked half."""
    bands, end = [], 0
    for queries in (q / math.sqrt(q.size(-1))).split(_QUERY_BAND, dim=2):
        start, end = end, end + queries.size(2)
        scores = queries @ k[:, :, :end].mT
        mask = torch.ones(end - start, end, device=q.device).tril(start).log()  # 0 for the past, -inf for the future
        bands.append(dropout((scores + mask).softmax(dim=-1), p) @ v[:, :, :end])
    return torch.cat(bands, dim=2)
