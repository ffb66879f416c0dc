"""Generated loops, with random nesting, state and pause positions, give the same result as without hopt."""

import random

from resume_checks import find_inexact_loops

HEADER = """
import collections, copy, itertools, random, types
import numpy, torch
from tqdm import tqdm

def iterate_totals(items):
    total = 0
    for item in items:
        total += int(item)
        yield total
"""
# Each kind of state: its initial value, a statement that changes it by `x`, and an expression that reads it.
STATE_KINDS = [
    ("0.5", "{0} = {0} * 0.9 + x", "{0}"),
    ("[]", "{0}.append(x)", "sum({0})"),
    ("[[0]]", "{0} = [{0}[-1], [x]]; {0}[0].append(x)", "sum(map(sum, {0}))"),
    ("{{}}", "{0}[int(x * 7) % 3] = {0}.pop(int(x * 5) % 3, 0) + x", "sum(i * v for i, v in enumerate({0}.values()))"),
    ("set()", "{0} ^= {{int(x * 100) % 5}}", "sum({0})"),
    ("collections.deque(maxlen=2)", "{0}.append(x)", "sum({0})"),
    ("types.SimpleNamespace(total=0)", "{0}.previous = copy.copy({0}); {0}.total += x", "{0}.total"),
    ("numpy.zeros(200)", "{0}[int(x * 9) % 200 :] += x", "{0}.sum()"),
    ("numpy.random.default_rng(0)", "{0}.random()", "{0}.random()"),
    ("torch.zeros(300)", "{0}.mul_(0.9).add_(torch.rand(300), alpha=x)", "{0}.sum().item()"),
    ("torch.ones(2)", "{0} = torch.cat([{0}[1:], torch.tensor([x])])", "{0}.sum().item()"),
    ("itertools.count()", "next({0})", "next({0})"),
    ("iterate_totals(itertools.cycle(range(4)))", "x += next({0})", "next({0})"),
    (
        "iter(torch.utils.data.DataLoader(range(5000), shuffle=True))",
        "x += next({0}).item() / 5000",
        "next({0}).item()",
    ),
]
ITERABLES = [
    "range(3)",
    "random.sample(range(9), 3)",
    "numpy.random.permutation(3)",
    "torch.utils.data.DataLoader(range(3), shuffle=True)",
    "iterate_totals(random.randrange(3) for _ in range(3))",
]
LOOP_HEADERS = [
    "for item in loop({0}):",
    "for item, _ in enumerate(loop({0}), 1):",
    "for item, _ in loop(enumerate({0})):",
    "for item in tqdm(loop({0})):",
    "for item in iterate_totals(loop({0})):",
]


def generate_statements(rng, variables):
    lines = []
    for name, (initial_value, update, expression) in rng.sample(variables, rng.randint(1, len(variables))):
        lines += [f"x = (x + random.random() + {expression.format(name)}) % 1", update.format(name)]
        if rng.random() < 0.1:
            lines.append(f"if x < 0.3: {name} = {initial_value.format()}")
    return lines


def generate_loop(rng, variables, depth):
    is_resumable = depth == 3 or rng.random() < 0.8
    header = rng.choice(LOOP_HEADERS).format(rng.choice(ITERABLES)) if is_resumable else "for item in range(2):"
    body = ["x = (x + int(item) / 7) % 1", *generate_statements(rng, variables)]
    inner_loop_count = 0 if depth == 3 else rng.choice([0, 1, 1, 2] if is_resumable else [1])
    for _ in range(inner_loop_count):
        body += generate_loop(rng, variables, depth + 1) + generate_statements(rng, variables)
    if not inner_loop_count:
        body += ["step()", *(["if x < 0.2: break"] if rng.random() < 0.3 else [])]
    return [header, *(f"    {line}" for line in body)]


def generate_function(seed):
    rng = random.Random(seed)
    variables = [(f"state_{index}", kind) for index, kind in enumerate(rng.choices(STATE_KINDS, k=4))]
    lines = ["x = 0.0", *(f"{name} = {kind[0].format()}" for name, kind in variables)]
    for _ in range(rng.randint(1, 2)):
        lines += generate_loop(rng, variables, depth=1) + generate_statements(rng, variables)
    lines += ["for _ in loop(range(9)):", "    step()"]  # every pause position is followed by a safe point
    lines.append(f"return x, {', '.join(kind[2].format(name) for name, kind in variables)}")
    return "\n".join([f"def run_loop_{seed}(loop, step):", *(f"    {line}" for line in lines), ""])


def test_generated_loops_with_pauses_match_uninterrupted_run(local_project):
    seeds = range(25)
    source, pause_steps = HEADER + "".join(map(generate_function, seeds)), random.Random(0).sample(range(1, 9), 3)
    assert find_inexact_loops(local_project, source, [f"run_loop_{seed}" for seed in seeds], pause_steps) == []
