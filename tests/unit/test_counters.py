import re
from pathlib import Path

from anycastd.datapath import counters

ROOT = Path(__file__).parents[2]


def test_python_and_the_kernel_number_the_counters_alike():
    header = (ROOT / "kernel/bpf/counters.h").read_text()
    assert tuple(re.findall(r"^\t(\w+),$", header.lower(), re.MULTILINE)) == counters.BPF


def test_the_docs_explain_every_counter_and_no_other():
    page = (ROOT / "docs/counters.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == sorted(counters.ALL)
