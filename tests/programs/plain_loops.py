"""Loops that declare no state and need no torch.

Each takes ``loop``, which is ``trial.resumable`` or ``iter``, and calls ``step`` at least eight times. Its result
depends on all of its state.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import os
import pathlib
import queue
import random
import tempfile
import threading
import weakref

import numpy
from tqdm import tqdm

GLOBAL_HISTORY = []
global_step_count = 0


def run_running_totals(loop, step):
    history = []
    for epoch in loop(range(3)):
        total, count = 0.0, 0
        for index in loop(range(4)):
            total, count = total + random.random() * index + epoch, count + 1
            step()
        history.append(total / count)
    return history


def run_globals_and_class_attributes(loop, step):
    global global_step_count

    class Node:
        instance_count = 0

        def __init__(self):
            Node.instance_count += 1
            self.index = Node.instance_count

    nodes = []
    for index in loop(range(10)):
        global_step_count += index
        GLOBAL_HISTORY.append(global_step_count)
        nodes.append(Node())
        step()
    return GLOBAL_HISTORY, [(node.index, isinstance(node, Node)) for node in nodes]


def run_closures_created_in_loop(loop, step):
    callbacks, scale, results = [], 1, []

    def add_scale(value, history=[]):  # noqa: B006
        history.append(value)
        return sum(history) + scale

    for index in loop(range(10)):
        scale += index
        callbacks += [lambda offset=index: scale + offset, functools.partial(add_scale, index)]  # noqa: B023
        results.append([callback() for callback in callbacks])
        step()
    return results


def run_aliases_and_cycles(loop, step):
    initial_list = current_list = []
    graph = {"self": None}
    for index in loop(range(10)):
        if index == 1:
            current_list = graph["items"] = [initial_list]
            graph["self"], pair = graph, (current_list, initial_list)
        current_list.append(index)
        initial_list.append(-index)
        step()
    return graph["self"] is graph, pair[0] is graph["items"], pair[1] is initial_list, graph["items"]


def run_containers(loop, step):
    Point = collections.namedtuple("Point", "x items")

    @dataclasses.dataclass(frozen=True, slots=True)
    class Key:
        index: int

    class Phase(enum.Enum):
        WARMUP, TRAINING = 1, 2

    class Config(dict):
        def __init__(self):
            self.__dict__ = self

    cache, counts, groups = collections.OrderedDict(a=0, b=0), collections.Counter(), collections.defaultdict(list)
    window, values_by_key, phase, points, configs = collections.deque(maxlen=3), {}, Phase.WARMUP, [], []
    for index in loop(range(10)):
        cache.move_to_end("ab"[index % 3 == 0])
        counts[index % 3, "x"] += 1
        groups[index % 2].append(list(cache))
        window.append(index)
        values_by_key[Key(index % 4)] = values_by_key.get(Key(index % 4), 0) + index
        phase = Phase.TRAINING if index == 1 else phase
        points.append(Point(index, groups[0]))
        configs.append(Config())
        configs[0].last_index = index
        step()
    return counts, dict(groups), window, list(values_by_key.values()), phase is Phase.TRAINING, points, configs


def run_array_views(loop, step):
    table = numpy.zeros((6, 400), order="F")
    row, views = table[1], []
    for index in loop(range(10)):
        views.append(table[index % 6, ::-2])
        if index == 2:
            new_table = numpy.ones(500)
            views += [new_table[::2], new_table.reshape(2, -1).T]
        for view in views:
            view += index
        row *= 1.5
        step()
    return table.sum(), new_table.sum()


def run_long_containers(loop, step):
    names, rows = [f"name {index}" for index in range(3000)], [{"count": 0} for _ in range(1500)]
    first_row, buffer, values_by_state = rows[0], collections.deque(maxlen=1200), {}
    for index in loop(range(10)):
        random.shuffle(names)
        for row in rows[: index + 1]:
            row["count"] += 1
        buffer.extend((numpy.full(2, random.random()), index) for _ in range(400))
        values_by_state.update({(index, other): random.random() for other in range(300)})
        step()
    return names[:5], first_row, sum(array[0] for array, _ in buffer), sum(values_by_state.values())


def run_generators_created_in_loop(loop, step):
    values = []
    for index in loop(range(10)):
        if index == 1:
            rngs = numpy.random.default_rng(1), numpy.random.RandomState(2), random.Random(3)
            shared_rng = numpy.random.mtrand._rand
        if index >= 1:
            values += [rngs[0].random(), rngs[0].spawn(1)[0].random(), rngs[1].normal(), rngs[2].gauss(0, 1)]
            values += [shared_rng.rand(), numpy.random.rand()]
        step()
    return values


def run_in_place_shuffle(loop, step):
    order, array, seen = list(range(4)), numpy.arange(4), []
    for _ in loop(range(2)):
        random.shuffle(order)
        numpy.random.shuffle(array)
        for items in (order, array, {str(item): item for item in order}.items()):
            for item in loop(items):
                seen.append(item)
                step()
    return seen


def run_shuffle_buffer(loop, step):
    def iterate_shuffled(items):
        buffer = []
        for item in items:
            buffer.append(item)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer

    seen = []
    for _ in loop(range(2)):
        for item in loop(iterate_shuffled(range(7))):
            seen.append((item, random.random()))
            step()
    return seen


def run_stateful_iterable(loop, step):
    class Batches:
        def __init__(self):
            self.epoch, self.order = 0, list(range(4))

        def __iter__(self):
            self.epoch += 1
            random.Random(self.epoch).shuffle(self.order)
            return iter([(self.epoch, item) for item in self.order])

    batches, seen = Batches(), []
    for _ in loop(range(3)):
        for batch in loop(batches):
            seen.append(batch)
            step()
    return seen


def run_live_iterators(loop, step):
    def iterate_forever(items):
        while True:
            random.shuffle(items)
            for start in range(0, len(items), 2):
                yield items[start : start + 2]

    batches, counter, colors = iterate_forever(list(range(6))), itertools.count(5), itertools.cycle("abc")
    numbered, seen = enumerate(iter(range(100, 200))), []
    for _ in loop(range(12)):
        seen.append((next(batches), next(counter), next(colors), next(numbered)))
        step()
    return seen


def run_slices_of_one_generator(loop, step):
    def iterate_squares():
        total = 0
        while True:
            total += random.randrange(10)
            yield total**2

    squares, seen = iterate_squares(), []
    for _ in loop(range(3)):
        for square in loop(itertools.islice(squares, 4)):
            seen.append(square)
            step()
    return seen


def run_wrappers(loop, step):
    seen = []
    for epoch_index, epoch in enumerate(tqdm(loop("abc")), start=1):
        progress_bar = tqdm(enumerate(zip(loop(range(4)), "wxyz", strict=True)))
        for index, pair in progress_bar:
            progress_bar.set_description(epoch)
            seen.append((epoch_index, epoch, index, pair))
            step()
    return seen


def run_wrapping_generator(loop, step):
    def add_totals(items):
        total = 0
        for item in items:
            total += item
            yield total

    seen = []
    for outer_total in add_totals(loop(range(1, 4))):
        for index, inner_total in enumerate(add_totals(loop(range(4)))):
            seen.append((outer_total, index, inner_total))
            step()
    return seen


def run_comprehension(loop, step):
    totals = []
    for epoch in loop(range(5)):
        totals.append([step() or random.random() for _ in loop(range(2))])
        totals.append(sum(epoch * index for index in loop(range(3))))
    return totals


def run_values_on_interpreter_stack(loop, step):
    def run_epoch():
        total = 0.0
        for _ in loop(range(2)):
            total += random.random()
            step()
        return total

    total, pairs = 0.0, []
    for _ in loop(range(2)):
        total += run_epoch()
        pairs.append((run_epoch(), run_epoch()))
    return total, pairs


def run_folds_with_early_return(loop, step):
    def run_fold(fold):
        weights, sums = numpy.zeros(500), []
        for epoch in loop(range(5)):
            weights += numpy.random.rand(500)
            sums.append(weights.sum())
            step()
            if epoch == 2 + fold % 2:
                return weights.max(), sums
        return None

    return [run_fold(fold) for fold in range(3)]


def run_break_and_else(loop, step):
    events = []
    for fold in range(3):
        for epoch in loop(range(4)):
            step()
            if epoch == 2 and fold != 1:
                break
        else:
            fold += 10
        events = [*events, fold]
    return events


def run_plain_outer_loop_with_early_stopping(loop, step):
    weight, best_weight, bad_epoch_count = numpy.zeros(300), -1.0, 0
    while bad_epoch_count < 2:
        for _ in loop(range(2)):
            weight += 1 if weight[0] < 8 else 0
            step()
        best_weight, bad_epoch_count = (weight[0], 0) if weight[0] > best_weight else (best_weight, bad_epoch_count + 1)
    return best_weight, weight.sum()


def run_control_flow_at_top_of_epoch(loop, step):
    history, pending_names = [], ["a", "b", "c"]
    for epoch in loop(range(3)):
        name, previous_value = pending_names.pop(), history[-1] if epoch else 0
        assert len(history) == 4 * epoch
        for _ in loop(range(4)):
            history.append(f"{previous_value}{name}")
            step()
    return history


def run_files_locks_and_loggers(loop, step):
    logger, lock, lines = logging.getLogger("training"), threading.Lock(), []
    with tempfile.TemporaryDirectory() as directory, open(os.path.join(directory, "data"), "w+") as writer:
        print(*range(20), sep="\n", file=writer, flush=True)
        with open(writer.name) as reader:
            for index in loop(range(10)):
                if index == 1:
                    log_file, other_lock = open(os.devnull, "w"), threading.RLock()  # noqa: SIM115
                with lock:
                    lines.append(reader.readline())
                if index >= 1:
                    with other_lock:
                        print(index, file=log_file)
                logger.info("step %d", index)
                step()
    return lines


def run_weak_references_and_methods(loop, step):
    class Accumulator:
        total = 0

        def add_value(self, value):
            self.total += value

    accumulators, methods, references = [], [], []
    for index in loop(range(10)):
        accumulators.append(Accumulator())
        methods += [accumulators[-1].add_value, weakref.proxy(accumulators[-1]).add_value]
        references.append(weakref.ref(accumulators[-1]))
        for method in methods:
            method(index)
        step()
    return [reference().total for reference in references]


def run_manual_iteration(loop, step):
    steps, total = loop(range(10)), 0
    while (index := next(steps, None)) is not None:
        total = 2 * total + index
        step()
    return total


def run_pandas_and_scikit_learn(loop, step):
    import pandas
    from sklearn.linear_model import SGDRegressor

    table, regressor = pandas.DataFrame({"x": numpy.zeros(3)}), SGDRegressor(random_state=numpy.random.RandomState(0))
    for index in loop(range(9)):
        table.loc[index % 3, "x"] += index
        regressor.partial_fit(numpy.random.rand(5, 2), numpy.random.rand(5))
        step()
    return table["x"].tolist(), regressor.coef_.tolist()


def run_progress_bar_as_counter(loop, step):
    progress_bar, pending_items = tqdm(total=10), None
    for index in loop(itertools.count()):
        pending_items = pending_items or queue.Queue()
        pending_items.put(index)
        progress_bar.update()
        step()
        if progress_bar.n == 10:
            return list(pending_items.queue)


def run_files_that_replayed_code_overwrites(loop, step):
    directory = pathlib.Path(os.environ["HOPT_TRIAL_DIR"], f"files-{os.environ.get('RANK')}")
    directory.mkdir(exist_ok=True)
    best_path, buffer = directory / "best", numpy.memmap(directory / "buffer", float, "w+", shape=(3, 3))
    best_path.write_text("initial")
    with open(directory / "log", "w") as log_file:
        print("header", file=log_file)
        for fold in range(3):
            for epoch in loop(range(3)):
                buffer[fold, epoch] = random.random()
                print(fold, epoch, file=log_file)
                if epoch == 0:
                    best_path.write_text(f"fold {fold}")
                step()
            (directory / f"fold-{fold}").write_text(best_path.read_text())
    return buffer.tolist(), [path.read_text() for path in sorted(directory.glob("[fl]*"))]


def run_set_order(loop, step):
    words, numbers, orders = set(), set(range(0, 90_000, 64)), []
    for index in loop(range(10)):
        words.update(f"word {random.random()}" for _ in range(index))
        words.difference_update(list(words)[:: 3 + index])
        numbers.difference_update(random.sample(list(numbers), 9))
        numbers.update(random.randrange(10**6) for _ in range(9))
        orders.append((list(words), list(numbers)[::200], numbers.pop()))
        step()
    return orders


def run_sentinels_and_dict_views(loop, step):
    counts = {}
    for index in loop(range(10)):
        if index == 0:
            defaults, keys = [dataclasses.MISSING, functools._initial_missing], counts.keys()
        counts[index] = len(keys)
        step()
    return defaults == [dataclasses.MISSING, functools._initial_missing], counts
