import re
from pathlib import Path

import pytest
from helpers import refusal, words

from benchmarks import gpu_check


@pytest.mark.slow
def test_on_a_cpu_it_runs_the_same_code_and_writes_its_report():
    with pytest.raises(SystemExit) as ended:
        gpu_check.main(words("--device cpu --out report.md"))
    report = Path("report.md").read_text("utf-8")
    assert not ended.value.code, report
    assert re.search(r"tests: passed.*\d passed", report, re.DOTALL)
    assert "graph breaks: 0\nrecompilations: 0" in report
    assert re.search(r"transformers, AdamW +[1-9]", report)
    assert "%\n" in report.partition("costliest kernels")[2]


def test_a_part_that_runs_out_of_time_is_reported_and_a_users_file_is_kept():
    outputs = {"ours": gpu_check.run_part("ours", "cpu", Path.cwd(), 0)}
    assert re.match(r"ours: FAILED.*out of time", gpu_check.describe(outputs, "cpu")[0], re.DOTALL)
    Path("notes.md").write_text("mine")
    assert "would be lost" in refusal(gpu_check.main, words("--device cpu --out notes.md"))
