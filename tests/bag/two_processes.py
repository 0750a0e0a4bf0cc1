"""One of two processes that share a table: `python -m tests.bag.two_processes PORT RANK`."""

import functools
import sys

import jax
import numpy as np


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=90,
    )
    # These make devices as they are imported, which must come after the above.
    import jax_ascend_ops as jao
    from tests.bag import oracle as bag_oracle
    from tests.bag.test_sharded import bags
    from tests.core.programs import CLOSE, with_gradients
    from tests.support import assert_matches

    mesh = jax.make_mesh((2,), ("rows",))
    cotangent, table, *lists = bags()
    mine = slice(rank * len(table) // 2, (rank + 1) * len(table) // 2)
    sharding = jax.NamedSharding(mesh, jax.P("rows"))
    split = jax.make_array_from_process_local_data(sharding, table[mine])
    assert not split.is_fully_addressable

    modes = {"sum": np.linspace(-1, 1, len(lists[0]), dtype=np.float32), "mean": None, "max": None}
    for mode, scales in modes.items():
        options = {"mode": mode, "per_sample_weights": scales, "padding_idx": 3}
        bag = functools.partial(
            jao.sharded.embedding_bag,
            indices=lists[0],
            offsets=lists[1],
            mesh=mesh,
            axis_name="rows",
            **options,
        )
        with jax.set_mesh(mesh):
            y, (gradient,) = jax.jit(functools.partial(with_gradients, bag, cotangent))(split)
        assert_matches(y, np.float32(bag_oracle.forward(table, *lists, **options)[0]), CLOSE)
        wanted = bag_oracle.gradients(cotangent, table, *lists, **options)[0]
        assert_matches(gradient.addressable_data(0), np.float32(wanted[mine]), CLOSE)
    print(f"{len(modes)} modes agree")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
