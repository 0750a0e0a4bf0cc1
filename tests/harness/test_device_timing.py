"""Timing by a GPU's own clock, as far as a CPU and a synthetic trace can test it."""

from types import SimpleNamespace

from jax_ascend_ops.harness import device_timing


def test_busy_time_is_the_union_of_the_gpu_streams_within_a_turn():
    def plane(name, **lines):
        def event(label, start, stop):
            return SimpleNamespace(name=label, start_ns=start, duration_ns=stop - start)

        lines = [SimpleNamespace(name=n, events=[event(*e) for e in es]) for n, es in lines.items()]
        return SimpleNamespace(name=name, lines=lines)

    host = plane("/host:CPU", Stream=[("jax_ascend_ops turn 3", 10, 100), ("launch", 0, 100)])
    gpu = plane(
        "/device:GPU:0",
        Stream1=[("earlier", 0, 12), ("kernel", 20, 40), ("later", 200, 300)],
        Stream2=[("copy", 30, 50), ("inside", 31, 33)],
        Modules=[("summary", 0, 100)],
    )
    turn_spans, gpu_spans = device_timing.read_trace(SimpleNamespace(planes=[host, gpu]))
    assert turn_spans == {3: (10, 100)}
    assert device_timing.busy_time(gpu_spans, turn_spans[3]) == 2 + 30


def test_a_trace_without_gpu_work_gives_no_times():
    assert device_timing.busy_seconds({"idle": lambda: None}, rounds=1) is None
