"""SplitMix64 (Steele, Lea and Flood, 2014) as a function of a key and a counter.

Written with operators alone, so the same lines serve int64 tensors and compiled kernels.
"""

from typing import Any


def bits(key: Any, counter: Any) -> Any:
    """64 random bits. The masks make the signed shifts logical."""
    z = key + counter * -0x61C8864680B583EB
    z = (z ^ ((z >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    z = (z ^ ((z >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return z ^ ((z >> 31) & 0x1FFFFFFFF)


def below(random_bits: Any, bound: Any) -> Any:
    """floor(bound * bits / 2^64), uniform on 0 .. bound-1, for a bound under 2^31."""
    low = ((random_bits & 0xFFFFFFFF) * bound) >> 32
    return (((random_bits >> 32) & 0xFFFFFFFF) * bound + low) >> 32


def centred(random_bits: Any) -> Any:
    """An odd integer in (-2^24, 2^24), which float32 holds exactly."""
    return (random_bits >> 39) | 1
