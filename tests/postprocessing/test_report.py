import base64
import json
import re
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from matplotlib.figure import Figure
from support import INPUT, PROGRAM, SHARED, SOURCES, Test, changed, restarted, tool, train, unbroken

from postprocessing.bands import MOST_POINTS, thin, thin_rate
from postprocessing.curves import Curves
from postprocessing.run import read_run


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.tags: set[str] = set()
        self.texts: list[str] = []
        self.figures: dict[str, str] = {}  # their text, by title
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str]]) -> None:
        self.tags.add(tag)
        if tag == "img":
            fields = dict(attributes)
            svg = base64.b64decode(fields["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.figures[fields["alt"]] = " ".join(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data: str) -> None:
        self.texts.append(data)

    def after(self, label: str, count: int = 1) -> list[str]:
        place = self.texts.index(label) + 1
        return self.texts[place : place + count]


class Report(Test):
    def report(self, *arguments: object) -> Page:
        outcome = tool("report", *arguments, "--output", self.scratch / "page.html")
        self.assertEqual((outcome.status, outcome.err), (0, ""))
        return Page(self.scratch / "page.html")

    def test_tasks(self) -> None:
        # Equal choices tie, and the first is picked.
        task = self.scratch / "Quiz.jsonl"
        rows = [{"context": "a", "choices": ["b", "b"], "answer": answer} for answer in (0, 1, 1, 1)]
        task.write_text("".join(json.dumps(row) + "\n" for row in rows))
        train("tasks", "--run.stop_after=5")
        page = self.report(train("tasks", f"--data.tasks={task}"), unbroken())
        self.assertEqual(page.after("Task quiz"), ["25.00%, normalised 25.00%"])
        self.assertIn("accuracy, %", page.figures["Task scores: quiz"])
        self.assertIn("quiz", self.report(SHARED / "tasks").figures["Task scores, normalised"])

    def test_validation_by_dataset_is_compared_only_on_equal_samples(self) -> None:
        runs = [self.copy_of(unbroken(), name) for name in "abc"]
        for run, code in zip(runs, ("c0", "c0", "c1"), strict=True):
            rows = [f"{n},,3,9,all-{code}\n{n},web,{n},4,w0\n{n},code,{n},5,{code}\n" for n in (4, 8, 12)]
            (run / "valid_loss.csv").write_text("step,dataset,loss,targets,identity\n" + "".join(rows))
        self.assertRegex(self.report(runs[0]).figures["Validation loss by dataset"], r"web\s+code")
        self.assertIn("Validation loss", self.report(*runs[:2]).texts)
        texts = self.report(*runs).texts
        self.assertEqual(texts.index("Validation loss, data B") - texts.index("Validation loss, data A"), 3)
        self.assertEqual([texts.count(f"Validation loss by dataset: {n}") for n in ("web", "code")], [1, 2])
        (runs[0] / "valid_loss.csv").write_text(
            "step,dataset,loss,targets,identity\n4,web,2,4,w\n8,web,2,4,w\n"
        )
        self.assertNotIn("Validation loss by dataset", self.report(runs[0]).figures)
        # Runs that have not recorded their samples.
        for run in runs:
            (run / "valid_loss.csv").unlink()
        (runs[2] / "input.ini").write_text(INPUT.read_text().replace("3,1,0", "1,1,0"))
        self.assertIn("Validation loss, data B", self.report(runs[0], runs[2]).texts)

    def test_equal_curves_take_turns_and_flat_ones_go(self) -> None:
        runs = [read_run(path, "run") for path in (unbroken(), restarted())]
        axes = Figure().add_subplot()
        Curves(runs, "step").panels(range(1, 99))[0].draw(axes)
        looks = [(line.get_linestyle(), line.get_markersize()) for line in axes.lines]
        self.assertEqual([looks[0][0], looks[2][0]], ["-", "--"])
        self.assertGreater(looks[1][1], looks[3][1])
        self.assertNotIn("Loss scale", self.report(unbroken()).figures)

    def test_experts_loads(self) -> None:
        run = self.copy_of(unbroken())
        rows = [
            f"{step},{layer},1,0,{3 - layer},{1 + layer}\n" for step in range(1, 2000) for layer in (0, 1)
        ]
        (run / "experts.csv").write_text("step,layer,balance_loss,z_loss,expert_0,expert_1\n" + "".join(rows))
        loads = read_run(run, "run").loads
        self.assertEqual((set(loads.busiest), loads.recent.tolist()), ({1.5}, [[1.5, 0.5], [1, 1]]))
        self.assertLessEqual({"Busiest expert", "Experts' loads"}, set(self.report(run).figures))

    def test_several_runs_whose_texts_are_markup(self) -> None:
        odd = '_<script>$x^$ "&'
        run = self.copy_of(changed(), odd)
        with (run / "input.ini").open("a") as settings:
            settings.write('comment = "</td><iframe> ""a"""\n')
        page = self.report(unbroken(), restarted(), run, "--title", "</title><script>", "--steps", "2:")
        self.assertFalse(page.tags & {"script", "iframe", "link", "a"})
        self.assertEqual(len(page.figures), 7)
        self.assertEqual(page.after("Restarts", 3), ["0", "1", "1"])
        self.assertEqual(
            page.after("Metrics, beside the first run's", 2), ["same bits in 12 steps", "differ from step 7"]
        )
        differences = page.texts[page.texts.index("Settings that differ") : page.texts.index("Training")]
        self.assertLessEqual({"optimizer.lr", "0.02", "zero.stage", '</td><iframe> "a"'}, set(differences))
        self.assertFalse({"run.dir", "model.hidden"} & set(differences))

        # A name is no formula, and a legend does not drop it for its underscore.
        copy = self.scratch / "alone.csv"
        copy.write_text("step,loss\n1,2\n")
        tool("report", copy, copy, "--label=a", "--label=_$x^$", "--figures", self.scratch, "--formats=svg")
        self.assertIn("_$x^$", " ".join(ElementTree.parse(self.scratch / "loss.svg").getroot().itertext()))

    def test_a_tuned_run_shows_where_it_began_and_its_best(self) -> None:
        run = train("tuned", f"--model.from={unbroken()}")
        initial = json.loads((run / "summary.json").read_text())["initial_valid_loss"]
        metrics = read_run(run, "tuned").metrics
        row = np.nanargmin(metrics["valid_loss"])
        page = self.report(run)
        self.assertEqual(page.after("Validation loss at the start"), [f"{initial:.4f}"])
        best = f"step {row + 1}, validation loss {metrics['valid_loss'][row]:.4f}"
        self.assertEqual(page.after("Best checkpoint"), [best])

    def test_phases_and_memory_are_those_of_the_summary(self) -> None:
        run = self.copy_of(restarted())
        summary = json.loads((run / "summary.json").read_text())
        summary |= {"steps_timed": 2, "planned_peak_bytes": 20 << 20, "peak_rss_bytes": 23 << 20}
        summary["phases"]["forward"] = {"min": 0.002, "mean": 0.004, "max": 0.006}
        (run / "summary.json").write_text(json.dumps(summary))
        page = self.report(run)
        least, mean, most, _, imbalance = page.after("forward", 5)
        self.assertEqual([least, mean, most, imbalance], ["1.00", "2.00", "3.00", "50%"])
        self.assertEqual(page.after("difference"), ["+3.0 MiB"])

    def test_restarts_are_marked_where_they_were(self) -> None:
        run = read_run(restarted(), "run")
        self.assertEqual(
            [(job["first_step"], job["ranks"]) for job in run.attempts], [("1", "1"), ("6", "2")]
        )
        for against, position in (("step", 6), ("tokens", 6 * 2 * 8)):
            axes = Figure().add_subplot()
            Curves([run], against).panels(range(1, 99))[0].draw(axes)
            self.assertEqual([line[0][0] for line in axes.collections[-1].get_segments()], [position])

    def test_a_job_whose_steps_were_lost_is_forgotten(self) -> None:
        train("lost", "--run.save=false", "--run.stop_after=3")
        self.assertEqual(len(read_run(train("lost", "--run.save=false"), "run").attempts), 1)

    def test_while_a_job_runs(self) -> None:
        run = self.scratch / "run"
        endless = ["--train.steps=1000000000", "--run.save_every=0", "--train.eval_every=0"]
        command = [PROGRAM, "train", INPUT, f"--run.dir={run}", *endless]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
            try:
                while not (run / "summary.json").exists() and job.poll() is None:
                    time.sleep(0.01)
                page = self.report(run)
            finally:
                job.terminate()
        self.assertEqual(page.after("Status"), ["running"])
        self.assertIn("forward", page.figures["Time per phase"])
        self.assertIn("weights", page.figures["Memory against the plan"])

    def test_a_run_that_has_only_begun_and_one_of_an_older_version(self) -> None:
        run = self.copy_of(unbroken())
        (run / "summary.json").unlink()
        (run / "status").write_text("running\n")
        (run / "metrics.csv").write_text("step,tokens,lo")
        (run / "attempts.csv").write_text("first_step,started\n1,20")
        page = self.report(run)
        self.assertEqual(page.after("Step"), ["0 of 12"])
        self.assertEqual(page.figures, {})
        self.assertEqual(self.report(SOURCES / "tests/data/format-1/run").after("Step"), ["2 of 5"])

    def test_preferences(self) -> None:
        metrics = self.scratch / "pairs.csv"
        header = "step,loss,tokens_per_s,margin,accuracy,valid_margin,valid_accuracy"
        metrics.write_text(f"{header}\n1,0.7,90,0,0,,\n2,0.6,100,0.25,0.75,0.125,0.5\n")
        page = self.report(metrics)
        for label, shown in {
            "Recent margin": "0.2500",
            "Validation margin": "0.1250",
            "Recent accuracy": "75.00%",
            "Validation accuracy": "50.00%",
            "Median throughput": "95 tokens/s",
        }.items():
            self.assertEqual(page.after(label), [shown])
        self.assertLessEqual({"Reward margin", "Accuracy"}, set(page.figures))

    def test_figures_for_papers(self) -> None:
        metrics = self.scratch / "images.csv"
        metrics.write_text("step,loss,valid_accuracy,tokens_per_s\n1,2,,90\n2,1,0.5,100\n")
        page = self.report(metrics)
        self.assertEqual(page.after("Validation accuracy"), ["50.00%"])
        self.assertEqual(page.after("Median throughput"), ["95 images/s"])
        self.assertEqual(tool("report", metrics, "--figures", self.scratch / "figures").status, 0)
        self.assertEqual((self.scratch / "figures/accuracy.png").read_bytes()[1:4], b"PNG")
        self.assertFalse(re.search(rb"/Type3", (self.scratch / "figures/loss.pdf").read_bytes()))

    def test_thinning_keeps_spikes_and_means(self) -> None:
        steps = np.arange(1.0, 1000 * MOST_POINTS + 1)
        values = np.where(steps == 54321, 1001, 1.0)
        band = thin(steps, values)
        self.assertLess(len(band.x), 2 * MOST_POINTS)
        self.assertEqual((band.x[0], band.x[-1], band.most.max(), band.mean.max()), (1, steps[-1], 1001, 2))
        self.assertAlmostEqual(thin_rate(steps, np.where(steps % 2, 1.0, 3.0)).mean[50], 1.5)

    def test_bad_arguments(self) -> None:
        page = "--output", self.scratch / "page.html"
        self.assert_refused(tool("report", self.scratch, *page), "has no metrics.csv")
        self.assert_refused(tool("report", self.scratch / "absent", *page), "absent: No such file")
        self.assert_refused(tool("report", unbroken()), "nothing to write")
        self.assert_refused(
            tool("report", unbroken(), "-o", unbroken() / "metrics.csv"), "not a name for a page"
        )
        self.assert_refused(tool("report", unbroken(), *page, "--steps=20:"), "the last step is 12")
        self.assert_refused(tool("report", *[unbroken()] * 13, *page), "12 at most")

    def test_without_its_packages_it_says_what_to_install(self) -> None:
        command = [sys.executable, "-SEB", SOURCES / "tools/lockstep-report", "run", "-o", "a.html"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, 2)
        self.assertIn("pip install h5py matplotlib", result.stderr)
