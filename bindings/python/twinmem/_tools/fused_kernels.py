"""Stand-ins for fused kernels in a dry run. They allocate and save what the real ones do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Any,
        key: Any,
        value: Any,
        bias: Any,
        spend: Callable[[float], None],
        seconds: float,
    ) -> Any:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[3])
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, bias, output, sums)
        context.cost = spend, seconds
        spend(seconds)
        return output

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        inputs = context.saved_tensors[:4]
        spend, seconds = context.cost
        # Five products to the forward's two, at a lower rate.
        spend(3 * seconds)
        return *(None if each is None else torch.empty_like(each) for each in inputs), None, None


class FusedLoss(torch.autograd.Function):
    """It makes both gradients in its forward, from logits of about the size of `hidden`."""

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any) -> Any:
        gradients = torch.empty_like(hidden), torch.empty_like(weight)
        logits = torch.empty_like(hidden)
        context.save_for_backward(*gradients)
        return logits.new_empty((1,) * hidden.dim())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return context.saved_tensors
