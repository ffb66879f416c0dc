"""Measures what automatic checkpoints cost: a safe point, a save, and data that does not change."""

import json
import os
import statistics
import tempfile
import time
import zlib

import numpy
import xxhash
from overhead import run_study

SAFE_POINT_PROGRAM = """
import time, torch
def train(hparams, trial):
    model = torch.nn.Linear(4, 1)
    for _ in trial.resumable(range(1)):
        start_time = time.perf_counter()
        for _ in trial.resumable(range({outer_count})):
            for _ in trial.resumable(range(1_000_000 // {outer_count})):
                pass
        return time.perf_counter() - start_time
"""
# The program saves after each step, as at a pause. `is_by_hand` saves only the tracked objects, without a loop.
SAVE_PROGRAM = """
import json, time, numpy, torch
from hopt.store.enums import StopReason
def train(hparams, trial):
    model = {model}
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.randn(8, 2, {width})
    data = {data}
    checkpointer, durations_s, history = trial._state.checkpointer, [], []
    checkpointer._checkpoint_io._should_write_in_background = lambda content: False
    if {is_by_hand}:
        trial.track(model=model, optimizer=optimizer, history=history)
    start_time = time.perf_counter()
    for step in range(8) if {is_by_hand} else trial.resumable(range(8)):
        if {is_by_hand} and step:
            checkpointer.complete_step()
            checkpointer.run_safe_point()
        durations_s.append(time.perf_counter() - start_time)
        optimizer.zero_grad()
        (loss := model(inputs).pow(2).mean()).backward()
        optimizer.step()
        history.append(loss.item() + len(data))
        size_bytes = max([path.stat().st_size for path in trial.dir.glob("hopt-checkpoint-*.pt")], default=0)
        trial._context.runner_client.is_save_requested = True
        start_time = time.perf_counter()
    (trial.dir / "result.json").write_text(json.dumps([durations_s, size_bytes]))
"""
ROUND_COUNT = 3
MODELS = {
    "MLP, 1M parameters": ("torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))", 512),
    "Transformer, 3M": (
        "torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(128, 4, 1024) for _ in range(9)))",
        128,
    ),
    "Transformer, 38M": ("torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(12)))", 512),
}
UNCHANGED_DATA = {"4 GB array": "numpy.ones(1 << 29)", "1M strings": "[f'image {index}.png' for index in range(10**6)]"}


def measure_save(model_name, is_by_hand=False, data="()"):
    """Return the time to enter the loop, the median time of a save, and the checkpoint's size."""
    model, width = MODELS[model_name]
    (trial,) = run_study(SAVE_PROGRAM.format(model=model, width=width, data=data, is_by_hand=is_by_hand)).trials
    (entry_s, *save_durations_s), size_bytes = json.loads((trial.dir / "result.json").read_text())
    return entry_s, statistics.median(save_durations_s), size_bytes


def time_checksums(data):
    """Return the time of one pass over ``data`` with XXH3 and with CRC-32."""
    durations_s = []
    for checksum in (xxhash.xxh3_128, zlib.crc32):
        start_time = time.perf_counter()
        checksum(data if isinstance(data, numpy.ndarray) else "\0".join(data).encode())
        durations_s.append(time.perf_counter() - start_time)
    return durations_s


def main():
    for outer_count in (1, 1000):
        duration_us = run_study(SAFE_POINT_PROGRAM.format(outer_count=outer_count)).best.value
        print(f"A safe point, in {outer_count} inner loops: {duration_us:.2f} us")
    for model_name in MODELS:
        rounds = [(measure_save(model_name, is_by_hand=True), measure_save(model_name)) for _ in range(ROUND_COUNT)]
        (_, tracked_s, tracked_bytes), (entry_s, save_s, size_bytes) = numpy.median(rounds, axis=0)
        print(
            f"{model_name}: entry {entry_s:.3f} s; save {save_s:.3f} s, tracked {tracked_s:.3f} s "
            f"({save_s / tracked_s:.2f}x); size {size_bytes / 1e6:.1f} MB ({size_bytes / tracked_bytes:.3f}x)"
        )
    model_name = next(iter(MODELS))
    for data_name, expression in UNCHANGED_DATA.items():
        rounds = [
            numpy.subtract(measure_save(model_name, data=expression), measure_save(model_name))
            for _ in range(ROUND_COUNT)
        ]
        entry_s, save_s, size_bytes = numpy.median(rounds, axis=0)
        xxh3_s, crc_s = time_checksums(eval(expression))
        print(
            f"{data_name} adds: entry {entry_s:.3f} s, save {save_s:.3f} s, {size_bytes:.0f} bytes; "
            f"one pass of XXH3 {xxh3_s:.3f} s, of CRC-32 {crc_s:.3f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.makedirs(f"{directory}/project")
        os.chdir(f"{directory}/project")
        main()
