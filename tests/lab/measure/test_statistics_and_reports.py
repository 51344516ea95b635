import csv
import io
import random

from attn8.lab.measure import statistics
from attn8.lab.measure.report import Report, Table, as_csv, as_html, as_markdown


def test_verdicts_on_simulated_processes():
    noise = random.Random(0)

    def verdicts(truth):
        return [
            statistics.paired([truth * noise.lognormvariate(0, 0.02) for _ in range(5)]).verdict
            for _ in range(300)
        ]

    assert verdicts(1).count("no clear difference") >= 290
    assert verdicts(1 / 1.1).count("slower") >= 290


def test_one_process_gives_no_verdict():
    assert statistics.paired([3.0]).verdict == "no clear difference"
    assert statistics.unpaired([3.0], [1.0, 1.0]).verdict == "no clear difference"


def test_users_text_stays_text():
    rows = [{"item": "=1+1", "x": -2.5}, {"item": '<script>|"a",\nb', "x": 1.0}]
    report = Report("<b>", ["<i>"], Table("t", rows))
    assert not any(tag in as_html(report) for tag in ("<script>", "<b>", "<i>"))
    assert r"\<script\>\|" in as_markdown(report)
    assert list(csv.reader(io.StringIO(as_csv(report))))[1:] == [
        ["'=1+1", "-2.5"],
        [rows[1]["item"], "1.0"],
    ]
