"""test-tube's parser and namespace, and the trials that grid and random search generate."""

import argparse
import copy
import itertools
import json
import pickle
import subprocess
import sys
import tarfile

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopt import HoptError, HyperOptArgumentParser, HyperParamOptimizer, SlurmCluster
from hopt.options.search_options import SearchOptions
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Choice, Range, Space


def create_parser(strategy="grid_search", **options):
    parser = HyperOptArgumentParser(strategy=strategy)
    for name, values in options.items():
        parser.opt_list(f"--{name}", options=values, tunable=True)
    return parser


def generate_trials(parser, argv=(), trial_count=None):
    return [vars(trial) for trial in parser.parse_args(list(argv)).generate_trials(trial_count)]


def generate_points(strategy, space, **search_options):
    search = SearchOptions(**search_options).build_settings(strategy, space)
    points = PointSequence(search)
    return [tuple(space.point_to_params(points.get_point(index)).values()) for index in range(search.nb_trials)]


@given(
    st.lists(st.integers(1, 5), max_size=4),
    st.sampled_from(["grid_search", "random_search"]),
    st.integers(0, 99),
    st.data(),
)
def test_point_sequence_with_any_starting_points_covers_grid_exactly_once(option_counts, strategy, seed, data):
    space = Space([Choice(f"p{index}", list(range(option_count))) for index, option_count in enumerate(option_counts)])
    grid = list(itertools.product(*map(range, option_counts)))
    starting_points = data.draw(st.lists(st.sampled_from(grid), max_size=3))
    points = generate_points(
        strategy,
        space,
        seed=seed,
        nb_trials=1000,
        starting_points=[dict(zip(space.shape, point, strict=True)) for point in starting_points],
    )
    assert sorted(points) == grid
    assert points[: len(set(starting_points))] == list(dict.fromkeys(starting_points))


def test_point_sequence_with_fixed_seed_matches_stored_format():
    mixed_space = Space(
        [Range("lr", 1e-5, 1e-1, is_log=True), Range("n", 1, 100, is_integer=True), Choice("c", list("abc"))]
    )
    assert generate_points("random_search", mixed_space, seed=7, nb_trials=2) == [
        (0.00137285439145, 21, "b"),
        (9.69359359633e-05, 64, "a"),
    ]
    finite_space = Space([Choice("c", list(range(7)))])
    assert generate_points("random_search", finite_space, seed=7) == [(5,), (1,), (2,), (0,), (6,), (4,), (3,)]


def test_grid_uses_test_tube_order_with_nb_trials_as_upper_bound():
    parser = create_parser(a=[1, 2], b=["x", "y"])
    grid = [tuple(trial.values()) for trial in generate_trials(parser, trial_count=99)]
    assert grid == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert generate_trials(parser, trial_count=0) == generate_trials(parser)
    assert len(generate_trials(parser, trial_count=3)) == 3
    assert len(generate_trials(create_parser(), trial_count=24)) == 1


@pytest.mark.slow
def test_grid_compared_with_released_test_tube_is_identical(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "--no-deps", "test-tube==0.7.5", "-d", tmp_path], check=True
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    (package,) = tmp_path.glob("*/test_tube")
    (package / "__init__.py").write_text("")  # test-tube's other modules fail to import with current dependencies.
    program = """
import json, sys
from {}.argparse_hopt import HyperOptArgumentParser
parser = HyperOptArgumentParser(strategy="grid_search")
for name, options in dict(z=[3, 1, 2], fixed=[5, 6], a=["b", "a"], m=[0.5, None, False, 7]).items():
    parser.opt_list("--" + name, options=options, tunable=name != "fixed", default=9)
print([[(trial.z, trial.fixed, trial.a, trial.m) for trial in parser.parse_args([]).generate_trials(trial_count)] for trial_count in (None, 5)])
"""
    expected, actual = (
        subprocess.check_output([sys.executable, "-c", program.format(package_name)], cwd=package.parent)
        for package_name in ("test_tube", "hopt")
    )
    assert actual == expected and expected.count(b"(") == 29


def test_opt_range_for_each_type_and_scale_generates_expected_values():
    def generate_values(strategy, trial_count=None, **options):
        parser = HyperOptArgumentParser(strategy=strategy)
        parser.opt_range("--x", tunable=True, **options)
        return [trial["x"] for trial in generate_trials(parser, trial_count=trial_count)]

    assert generate_values("grid_search", type=float, low=0, high=0.9) == [index / 10 for index in range(10)]
    log_grid = generate_values("grid_search", type=float, low=1e-4, high=1e-1, log_base=10, nb_samples=4)
    assert log_grid == [1e-4, 1e-3, 1e-2, 1e-1]
    assert generate_values("grid_search", type=int, low=16, high=128, log_base=2, nb_samples=4) == [16, 32, 64, 128]
    assert generate_values("grid_search", type=int, low=1, high=3) == [1, 2, 3]
    assert sorted(generate_values("random_search", type=int, low=1, high=3)) == [1, 2, 3]
    assert sorted(generate_values("random_search", 99, type=float, low=0, high=1, nb_samples=3)) == [0, 0.5, 1]
    samples = generate_values("random_search", 2000, type=float, low=1e-4, high=1, log_base=10)
    assert len(set(samples)) == 2000 and min(samples) >= 1e-4 and max(samples) <= 1
    assert 800 < sum(sample < 1e-2 for sample in samples) < 1200


def test_tunables_in_groups_parents_and_subcommands_are_searched():
    parent = HyperOptArgumentParser(strategy="random_search", add_help=False)
    parent.opt_list("-b", "--batch-size", options=[1, 2], tunable=True)
    argparse_parser = argparse.ArgumentParser(parents=[parent], add_help=False)
    parser = HyperOptArgumentParser(parents=[argparse_parser])
    parser.add_argument_group("model").opt_list(
        "--n", dest="sizes", nargs="+", type=int, options=[[1], [1, 2]], tunable=True
    )
    parser.add_subparsers(dest="subcommand").add_parser("fit").opt_list(
        "--k", type=float, options=["0.5"], tunable=True
    )
    assert generate_trials(parser, ["fit"]) == [
        {"batch_size": batch_size, "sizes": sizes, "subcommand": "fit", "k": 0.5}
        for batch_size in (1, 2)
        for sizes in ([1], [1, 2])
    ]
    assert HyperOptArgumentParser(parents=[parent]).strategy == "random_search"
    with pytest.raises(HoptError, match="Use hopt's parser as the outermost one"):
        SlurmCluster(argparse_parser.parse_args([])).optimize_parallel_cluster_cpu(print)


@pytest.mark.parametrize("argv", [["--a", "1"], ["--a=1"]])
def test_tunable_set_on_command_line_is_fixed(argv):
    assert generate_trials(create_parser(a=[5, 6], b=[7, 8]), argv) == [{"a": "1", "b": 7}, {"a": "1", "b": 8}]


def test_options_added_or_modified_after_parsing_apply_to_trials():
    parser = create_parser(a=[1, 2])
    known_args, remaining_argv = parser.parse_known_args(["--b", "3"])
    parser.opt_list("--b", type=int, options=[0], tunable=False)
    hparams = parser.parse_args(remaining_argv)
    hparams.c, parser.parsed_args["d"], parser.opt_args["--a"].opt_values = 4, 5, [9]
    assert known_args.a is None
    assert [vars(trial) for trial in hparams.trials(None)] == [{"a": 9, "b": 3, "c": 4, "d": 5}]


def test_namespace_when_copied_or_pickled_keeps_its_tunables():
    hparams = create_parser(a=numpy.arange(2)).parse_args([])
    assert vars(hparams) == {"a": None} and hparams.hpc_exp_number is None
    hparams.function = lambda: None
    for hparams_copy in (copy.copy(hparams), copy.deepcopy(hparams), pickle.loads(pickle.dumps(hparams))):
        assert [type(trial.a) for trial in hparams_copy.generate_trials()] == [numpy.int64] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_config_in_any_encoding_overrides_command_line_and_adds_names(tmp_path, encoding):
    (tmp_path / "c.json").write_text(
        json.dumps({"a": "é", "new": [1]}, ensure_ascii=False, indent=1).replace("\n", "\r\n"), encoding
    )
    parser = HyperOptArgumentParser()
    parser.add_argument("--a")
    parser.json_config("-c", "--config-file")
    hparams = parser.parse_args(["--a", "x", "-c", str(tmp_path / "c.json")])
    assert (hparams.a, hparams.new) == ("é", [1])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"a": 1,}', "line 1"),
        ("[1]", "one object"),
        ('{"a": 1, "a": 2}', "'a' is repeated"),
        ("[" * 10**6, "recursion"),
    ],
    ids=lambda value: value[:20],
)
def test_json_config_when_malformed_raises_error_with_file_name(tmp_path, text, expected_message):
    (tmp_path / "c.json").write_text(text)
    parser = HyperOptArgumentParser()
    parser.json_config("--config", default=str(tmp_path / "c.json"))
    with pytest.raises(HoptError, match=f"c.json.*{expected_message}"):
        parser.parse_args([])


def test_search_with_invalid_strategy_or_space_raises_specific_error():
    with pytest.raises(HoptError, match="Did you mean 'random_search'"):
        HyperOptArgumentParser(strategy="random_serach")
    with pytest.raises(HoptError, match="'a' needs a list"):
        create_parser(a=None)
    with pytest.raises(HoptError, match="needs nb_trials or budget_hours"):
        generate_points("random_search", Space([Range("x", 0, 1)]))
    with pytest.raises(HoptError, match="more than 1,000,000 trials"):
        generate_trials(create_parser(**{f"p{index}": range(10) for index in range(500)}))


def test_hyperparam_optimizer_with_space_declared_in_function_runs_full_grid():
    points = []
    HyperParamOptimizer().optimize(
        lambda optimizer: points.append((optimizer.tune_odds(2, 5, 0, "a"), optimizer.tune_choice(["x", "y"], 0, "b")))
    )
    assert points == [(3, "x"), (3, "y"), (5, "x"), (5, "y")]
