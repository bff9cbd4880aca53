"""Eight-bit products, for layers that do not learn."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pico_ray.model.torch_private import int8_product, pack_int8, quantise_rows

# Without VNNI, a CPU adds two products in 16 bits, which 255 * 64 * 2 just fits. The same range on every CPU also
# means that a head meets the vectors that it was trained on.
_LARGEST_WEIGHT = 64
_ROWS_STEP = 16
_NARROWEST = 256


def int8_pays(width: int, device: torch.device) -> bool:
    """In a narrow layer, rounding costs more time than the product saves."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return usable and device.type == "cpu" and width >= _NARROWEST


class Int8Linear:
    """Each token has a range of its own. So BERT's few huge values spoil no other token, and nor does its batch."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._scales = weight.abs().amax(1).clamp(min=1e-20) / _LARGEST_WEIGHT
        rounded = (weight / self._scales[:, None]).round_()
        self._packed = pack_int8(rounded.to(torch.int8))
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._sums, self._bias = rounded.sum(1) * self._scales, bias

    def __call__(self, rows: Tensor) -> Tensor:
        rounded, steps, least = quantise_rows(rows)
        # oneDNN makes a kernel for each number of rows, so there had better be few of those.
        padded = F.pad(rounded, (0, 0, 0, -len(rows) % _ROWS_STEP))
        products = int8_product(padded, self._packed, self._scales, self._zeros)[: len(rows)]
        return torch.addcmul(self._bias, products, steps, out=products).addcmul_(least, self._sums)
