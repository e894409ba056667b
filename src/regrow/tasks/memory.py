"""Refuses a job that cannot fit in memory, before it asks for any."""

from regrow import machine
from regrow.errors import InputError

IN_PARTS = "Seeds can be run in parts, as in -m runs=10 seed=0,10,20, and are pooled in the results."


def require_memory(estimate: int, advice: str) -> None:
    """`estimate` is in bytes. `advice` names the settings that drive it."""
    if estimate > (total := machine.memory()):
        raise InputError(
            f"This job needs about {estimate / 2**30:,.1f} GB of memory, and may use {total / 2**30:.1f} here. "
            f"{advice} {IN_PARTS}"
        )
