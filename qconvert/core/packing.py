"""How a quantized checkpoint stores a weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Packing:
    method: str  # the `quant_method` of a config, such as `gptq`
    element: str  # what one code is, such as `nf4`, `int4` or `fp8`
    bits: int

    @property
    def is_bitsandbytes(self) -> bool:
        return self.method == "bitsandbytes"

    def __str__(self) -> str:
        is_known_by_element = self.is_bitsandbytes or self.method == self.element
        return self.element if is_known_by_element else f"{self.method} {self.element}"


NF4 = Packing("bitsandbytes", "nf4", bits=4)
FP4 = Packing("bitsandbytes", "fp4", bits=4)
INT8 = Packing("bitsandbytes", "int8", bits=8)
FOUR_BIT = {"nf4": NF4, "fp4": FP4}  # by `bnb_4bit_quant_type`
UNRECORDED = Packing("packed", "packed", bits=4)  # of a base that is only known to have been packed
