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
        logits = weight.new_empty(hidden.shape)
        of_weight = torch.empty_like(weight) if weight.requires_grad else None
        context.save_for_backward(torch.empty_like(hidden), of_weight)
        return logits.new_empty((1,) * hidden.dim())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return context.saved_tensors


class RmsNorm(torch.autograd.Function):
    """It saves no fp32 copy of its input, and its backward overwrites the gradient that it gets."""

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any, touch: Callable[[int], None]) -> Any:
        scales = weight.new_empty(hidden.shape[:-1], dtype=torch.float32)
        context.save_for_backward(hidden, weight, scales)
        context.touch = touch
        touch(2 * hidden.nbytes)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        hidden, weight, _ = context.saved_tensors
        context.touch(3 * hidden.nbytes)
        return gradients[0], torch.empty_like(weight), None


class GatedProduct(torch.autograd.Function):
    """The activation of `gate` times `up`. Its backward overwrites the two with their gradients."""

    @staticmethod
    def forward(context: Any, gate: Any, up: Any, touch: Callable[[int], None]) -> Any:
        context.save_for_backward(gate, up)
        context.touch = touch
        touch(3 * gate.nbytes)
        return torch.empty_like(gate)

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        gate, up = context.saved_tensors
        context.touch(5 * gate.nbytes)
        return gate, up, None


class Rotation(torch.autograd.Function):
    """A rotary embedding that works in place, in both directions."""

    @staticmethod
    def forward(context: Any, values: Any, touch: Callable[[int], None]) -> Any:
        context.touch = touch
        touch(2 * values.nbytes)
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        context.touch(2 * gradients[0].nbytes)
        return gradients[0], None
