"""One of two processes that share a table: `python -m tests.bag.two_processes PORT RANK`."""

import functools
import sys

import jax
import numpy as np

from tests.core.meshes import join_two_processes


def main(port, rank):
    join_two_processes(port, rank)
    # Importing these creates the devices, which must happen after joining.
    import jax_ascend_ops as jao
    from tests.bag import oracle
    from tests.bag.support import draw_sharded_call
    from tests.core.programs import CLOSE, with_gradients
    from tests.support import assert_matches

    mesh = jax.make_mesh((2,), ("rows",))
    cotangent, table, indices, offsets = draw_sharded_call()
    own_rows = slice(rank * len(table) // 2, (rank + 1) * len(table) // 2)
    sharding = jax.NamedSharding(mesh, jax.P("rows"))
    sharded_table = jax.make_array_from_process_local_data(sharding, table[own_rows])
    assert not sharded_table.is_fully_addressable

    modes = {"sum": np.linspace(-1, 1, len(indices), dtype=np.float32), "mean": None, "max": None}
    for mode, weights in modes.items():
        options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 3}
        bag = functools.partial(
            jao.sharded.embedding_bag,
            indices=indices,
            offsets=offsets,
            mesh=mesh,
            axis_name="rows",
            **options,
        )
        with jax.set_mesh(mesh):
            y, (gradient,) = jax.jit(functools.partial(with_gradients, bag, cotangent))(
                sharded_table
            )
        assert_matches(y, np.float32(oracle.forward(table, indices, offsets, **options)[0]), CLOSE)
        expected = oracle.gradients(cotangent, table, indices, offsets, **options)[0]
        assert_matches(gradient.addressable_data(0), np.float32(expected[own_rows]), CLOSE)
    print(f"{len(modes)} modes agree")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
