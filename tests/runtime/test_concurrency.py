"""Streams, threads and CUDA graphs change no bit of a result, and scratch memory stays small."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from oracle import Case, check, same_bits
from plans import forcing, main_launch, prepared_for, workloads

from normlib import functional as F

CL = "channels_last"
STREAMS, REPEATS = 4, 1000
SHAPE = (24, 64, 64, 64)  # 12.6 MB, and more programs than a GPU runs at once
CONTIGUOUS = Case("group", SHAPE, 8, torch.float16)
SCHEDULED = [
    ("whole", CONTIGUOUS),
    ("lag", CONTIGUOUS),
    ("lag", Case("batch", SHAPE, 1, torch.float16, CL, running=True)),
    ("lag", Case("group", (8, 320, 48, 48), 32, torch.float16, CL)),
    ("split", Case("group", SHAPE, 8, torch.float16, CL)),
    ("pair", Case("batch", SHAPE, 1, torch.float16, CL, running=True)),
    ("parked", Case("batch", SHAPE, 1, torch.float16, CL, running=True)),
]
each_schedule = pytest.mark.parametrize(("schedule", "case"), SCHEDULED, ids=str)


def variation(t, number):
    """Other inputs, so that sums left in scratch memory by another call would show."""
    return t | {name: t[name] * (1 + number / 8) + number / 64 for name in ("x", "dy", "ddx")}


def differ(results, expected):
    """A flag on the GPU: reading it here would let the streams take turns."""
    return torch.stack([(results[name] != value).any() for name, value in expected.items()]).any()


def keep_the_stream_busy():
    torch.cuda._sleep(40_000_000)  # clock cycles, about 20 ms


@pytest.mark.gpu
@each_schedule
def test_threads_on_streams_of_their_own(schedule, case):
    t = case.tensors()
    inputs = [variation(t, number) for number in range(2 * STREAMS)]
    barrier = threading.Barrier(STREAMS, timeout=300)

    def repeat(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            flags = []
            barrier.wait()
            for i in range(REPEATS // STREAMS):
                if i % 25 == 0:  # let launches pile up, so that the streams' kernels overlap
                    keep_the_stream_busy()
                number = 2 * thread + i % 2
                flags.append(differ(case.passes(F, inputs[number]), expected[number]))
            return torch.stack(flags).sum().item()

    with forcing(schedule) as passes:
        check(case, t)
        forced = passes[:2] if schedule == "parked" else passes  # it has no double backward
        assert {prepared.plan.schedule for prepared in forced} == {schedule}
        expected = [case.passes(F, tensors) for tensors in inputs]
        torch.cuda.synchronize()
        with ThreadPoolExecutor(STREAMS) as pool:
            assert list(pool.map(repeat, range(STREAMS))) == [0] * STREAMS


def capture(case, t):
    """A graph of all three passes, and the tensors that it writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case.passes(F, t)
    with torch.cuda.graph(graph, stream=stream):
        results = case.passes(F, t)
    return graph, results


def overwrite(t, values):
    for name in ("x", "dy", "ddx"):
        t[name].copy_(values[name])


@pytest.mark.gpu
@each_schedule
def test_graphs_replayed_side_by_side_on_changing_inputs(schedule, case):
    t = case.tensors()
    inputs = [variation(t, number) for number in range(3)]
    buffers = [variation(t, 9) for _ in range(STREAMS)]
    with forcing(schedule):
        expected = [case.passes(F, tensors) for tensors in inputs]
        graphs = [capture(case, tensors) for tensors in buffers]
    streams, flags = [torch.cuda.Stream() for _ in range(STREAMS)], []
    torch.cuda.synchronize()
    for i in range(REPEATS):
        which, number = i % STREAMS, i % len(inputs)
        graph, results = graphs[which]
        with torch.cuda.stream(streams[which]):
            if i % 100 < STREAMS:
                keep_the_stream_busy()
            overwrite(buffers[which], inputs[number])
            graph.replay()
            flags.append(differ(results, expected[number]))
    torch.cuda.synchronize()
    assert torch.stack(flags).sum().item() == 0


@pytest.mark.gpu
@each_schedule
def test_kernels_run_on_the_current_stream(schedule, case):
    """The inputs arrive late on a side stream. A kernel on any other would read the old ones."""
    t = case.tensors()
    late = variation(t, 1)
    with forcing(schedule):
        expected = case.passes(F, t)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda.synchronize()
            case.passes(F, late)  # allocating new memory would wait for the stream
            for _ in range(10):
                keep_the_stream_busy()
            overwrite(late, t)
            results = case.passes(F, late)
        stream.synchronize()
    assert all(same_bits(results[name], value) for name, value in expected.items())


@pytest.mark.gpu
@each_schedule
def test_the_host_never_waits_for_the_gpu(schedule, case):
    t = case.tensors()
    with forcing(schedule):
        case.passes(F, t)
        torch.cuda.set_sync_debug_mode("error")
        try:
            case.passes(F, t)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_kernels_run_on_the_inputs_device():
    results = check(CONTIGUOUS, CONTIGUOUS.tensors(torch.device("cuda", 1)))
    assert {value.device.index for value in results.values()} == {1}
    assert torch.cuda.current_device() == 0


# Memory


@pytest.mark.gpu
@each_schedule
def test_measured_extra_memory(schedule, case):
    # The planner never gives a channels-last double backward to lag: its tiles are too short.
    orders = 2 if (schedule, case.layout) == ("lag", CL) else 3
    t = case.tensors()
    size = t["x"].nbytes
    with forcing(schedule):
        # Each order leaves more results as large as the input: y, then dx, then ddy and dx2.
        for order, results in enumerate([1, 2, 4][:orders]):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            case.passes(F, t, order)
            peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
            assert peak < (results + 0.05) * size, f"order {order}"


def input_bytes(case):
    return math.prod(case.shape) * case.dtype.itemsize


def extra_bytes(prepared):
    """Scratch, and the two statistics of each set."""
    return 4 * (sum(prepared.plan.scratch.values()) + 2 * prepared.plan.view.sets)


def allowed(step, case):
    """The double backward keeps five sums and the tangent four, where the others keep two."""
    return (0.1 if step in ("double_backward", "tangent") else 0.05) * input_bytes(case)


LARGE = {name: case for name, case in workloads().items() if input_bytes(case) > 10e6}


@pytest.mark.parametrize("name", LARGE)
def test_planned_extra_memory(name):
    for step, prepared in prepared_for(LARGE[name]).items():
        assert extra_bytes(prepared) < allowed(step, LARGE[name]), step


@pytest.mark.parametrize("name", LARGE)
def test_scratch_and_programs_grow_no_faster_than_the_input(name):
    case = LARGE[name]
    before = prepared_for(case)
    for axis in (0, -1):
        shape = list(case.shape)
        shape[axis] *= 10
        larger = replace(case, shape=tuple(shape))
        for step, prepared in prepared_for(larger).items():
            assert extra_bytes(prepared) < allowed(step, larger), step
            # Another schedule, or other tiles, may need more; the line above bounds those.
            old, new = before[step].plan, prepared.plan
            if (old.schedule, old.tile[:3]) == (new.schedule, new.tile[:3]):
                assert extra_bytes(prepared) <= 11 * extra_bytes(before[step]), step
                assert main_launch(new).programs <= 11 * main_launch(old).programs, step
