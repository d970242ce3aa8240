"""The five basic moves in JAX, compiled, on two CPU devices: jax_moves SIDE..."""

import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bench import peer

SPECS = {"S(0)": ("x", None), "S(1)": (None, "x"), "R": (None, None), "P": ("x", None, None)}


def measure(mesh: Any, case: str, side: int) -> None:
    held, wanted = case.split("->")
    before, after = (NamedSharding(mesh, PartitionSpec(*SPECS[text])) for text in (held, wanted))
    whole = (np.arange(side * side) % 1_000_003).astype(np.float32).reshape(side, side)
    # JAX has no Partial: the addends lie along a dim of their own, which is summed.
    original = jax.device_put(np.stack([3 * whole, -2 * whole]) if held == "P" else whole, before)
    move = jax.jit(lambda x: x.sum(0) if held == "P" else x, out_shardings=after)
    compiled = move.lower(original).compile()
    source = original

    def rewrite(repeat: int) -> None:
        nonlocal source
        source = (original * (-1) ** repeat).block_until_ready()

    def check(repeat: int, result: Any) -> None:
        peer.expect(result.sharding.is_equivalent_to(after, 2), case)
        for shard in result.addressable_shards:
            peer.expect(np.array_equal(shard.data, whole[shard.index] * (-1) ** repeat), case)

    times = peer.time_repeats(
        peer.repeats_for(whole.nbytes),
        rewrite,
        peer.nothing,
        lambda: compiled(source).block_until_ready(),
        check,
    )
    peer.report(peer.size_name(whole.nbytes), case, "JAX", times)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = Mesh(np.array(jax.devices()), ("x",))
    for side in sys.argv[1:]:
        for case in peer.CASES:
            measure(mesh, case, int(side))


if __name__ == "__main__":
    main()
