"""The layers of an int8 encoder: each as ONNX Runtime's operators on export, and otherwise as their plain twin.

No scale depends on other images in the batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from czsl_rt.models.fused import Attend
from czsl_rt.models.transformer import HEAD

# Without VNNI, x86 adds two products of a uint8 and a weight in 16 bits; 7-bit weights cannot overflow that.
WEIGHT_LIMIT = 63


def _operator(
    name: str, inputs: Sequence[Tensor | None], dtype: torch.dtype, shape: Sequence[int], **attrs: int | float
) -> Tensor:
    version = 1 if name.startswith("com.microsoft") else None
    return torch.onnx.ops.symbolic(name, inputs, dict(attrs), dtype=dtype, shape=shape, version=version)


class Int8Linear(nn.Module):
    """y = (q - zero) · step @ (weight · scales) + bias, where q is x · gain in 8 bits.

    With `by_token`, each row's step is the least that holds its largest value, and never below `step`.
    """

    weight: Tensor  # int8 [in, out]
    scales: Tensor
    bias: Tensor
    gain: Tensor | None
    step: Tensor
    zero: Tensor

    def __init__(
        self, weight: Tensor, scales: Tensor, bias: Tensor, gain: Tensor | None, step: float, zero: int, by_token: bool
    ) -> None:
        super().__init__()
        self.by_token, self._top = by_token, 255 - zero
        scalars = {"step": scales.new_tensor(step), "zero": scales.new_tensor(zero, dtype=torch.uint8)}
        for name, tensor in ({"weight": weight, "scales": scales, "bias": bias, "gain": gain} | scalars).items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * self.gain
        if not self.by_token:
            return self._multiply(x, self.bias)
        stretch = (x.amax(dim=1, keepdim=True) / (self._top * self.step)).clamp(min=1.0)
        return self._multiply(x * stretch.reciprocal(), None) * stretch + self.bias

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            q = _operator("QuantizeLinear", [x, self.step, self.zero], torch.uint8, x.shape)
            inputs = [q, self.weight, self.step, self.scales, self.zero, *(() if bias is None else (None, bias))]
            return _operator(
                "com.microsoft::MatMulIntegerToFloat", inputs, torch.float32, (x.shape[0], len(self.scales))
            )
        centred = ((x / self.step).round() + self.zero).clamp(0, 255) - self.zero
        return nn.functional.linear(centred * self.step, (self.weight * self.scales).T, bias)


class Int8Qkv(nn.Module):
    """Three products of one quantised input, which is cheaper than cutting one product in three."""

    def __init__(self, whole: Int8Linear) -> None:
        super().__init__()
        thirds = zip(*(tensor.chunk(3, dim=-1) for tensor in (whole.weight, whole.scales, whole.bias)), strict=True)
        self.parts = nn.ModuleList(
            Int8Linear(
                weight.contiguous(), scales.clone(), bias.clone(), None, float(whole.step), int(whole.zero), False
            )
            for weight, scales, bias in thirds
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        return [part(x) for part in self.parts]


class FusedAttend(Attend):
    """One operator, with no transposed copies around it."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(q, k, v, bias)
        inputs = [q, k, v, *(() if bias is None else (None, None, bias.expand(-1, 1, q.shape[1], -1)))]
        return _operator(
            "com.microsoft::MultiHeadAttention", inputs, q.dtype, q.shape, num_heads=q.shape[2] // HEAD, scale=1.0
        )
