"""A Triton kernel, which reads its arguments through raw pointers."""

import torch
import triton
import triton.language as tl


@triton.jit
def _multiply(left, right, result, count: tl.constexpr):
    at = tl.arange(0, count)
    tl.store(result + at, tl.load(left + at) * tl.load(right + at))


def scale(inputs, weight):
    result = torch.empty_like(inputs)
    _multiply[(1,)](inputs, weight, result, inputs.numel())
    return result
