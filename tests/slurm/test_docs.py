"""Runs every example in the README and the docs, page by page, on a real Slurm.

A block that starts with a file name in a comment is written to that file. Any other Python block is run as a
script, after PRELUDE. In shell blocks, the lines that start with a prompt are run.
"""

import re
import shlex
from textwrap import dedent

import pytest
from project import REPOSITORY_ROOT, wait_for_completion

from hopt import Study

PRELUDE = """
from hopt import HyperOptArgumentParser, SlurmCluster
def train(hparams):
    return hparams.lr
parser = HyperOptArgumentParser(strategy="random_search")
parser.opt_range("--lr", low=1e-4, high=1e-2, tunable=True)
cluster = SlurmCluster(parser.parse_args(), "runs")
"""
CODE_BLOCK_PATTERN = re.compile(r"^\.\. code-block:: (python|yaml|bash|console)\n\n((?:(?:   .*)?\n)+)", re.MULTILINE)
PAGES = [
    page
    for page in (REPOSITORY_ROOT / "README.rst", *sorted(REPOSITORY_ROOT.glob("docs/**/*.rst")))
    if CODE_BLOCK_PATTERN.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_docs_examples_on_slurm_succeed(project, start_slurm_cluster, page):
    start_slurm_cluster(extra_config="PartitionName=gpu Nodes=ALL")
    for block_index, (language, block) in enumerate(CODE_BLOCK_PATTERN.findall(page.read_text())):
        source = dedent(block)
        if file_name_match := re.match(r"# (\w+\.\w+)\n", source):
            project.write_file(file_name_match[1], source)
        elif language == "python":
            script_source = "import torch" * ("torch" in source) + PRELUDE + source
            project.run_python(project.write_file(f"example_{block_index}.py", script_source))
        for command_line in re.findall(r"^\$ (.*)", source, re.MULTILINE):
            project.run_command(*shlex.split(command_line))
    for study_path in project.path.glob("runs/*/version_*"):
        assert "failed" not in {trial.state for trial in wait_for_completion(Study(study_path)).trials}
