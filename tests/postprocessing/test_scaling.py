import json
import re
import subprocess

from support import INPUT, PROGRAM, SOURCES, Outcome, Test, tool

from postprocessing.files import InputError
from postprocessing.job_script import JobScript


class Scaling(Test):
    def jobs(self, name: str, *arguments: object) -> Outcome:
        return tool("scaling", "jobs", INPUT, "-o", self.scratch / name, "--lockstep", PROGRAM, *arguments)

    def test_a_study_on_this_machine(self) -> None:
        study = self.scratch / "it's; weak"
        outcome = self.jobs(study.name, "--weak", "--ranks=1,2", "--steps=5", "--train.global_batch=3")
        self.assertEqual(outcome.status, 0, outcome)
        self.assert_refused(tool("scaling", "plot", study), "has ended yet")
        subprocess.run([study / "submit"], check=True, stdout=subprocess.DEVNULL)
        self.assertIn("global_batch = 6", (study / "ranks-2/input.ini").read_text())
        self.assertEqual(json.loads((study / "ranks-2/summary.json").read_text())["layout"]["ranks"], 2)
        self.assertEqual(list(study.glob("*/checkpoints/*")), [])

        # Known rates in place of the measured ones. The first step is the warm-up.
        for ranks, rate in ((1, 100), (2, 150)):
            rows = [f"{step},1,{rate if step > 1 else 1}\n" for step in range(1, 6)]
            (study / f"ranks-{ranks}/metrics.csv").write_text("step,loss,tokens_per_s\n" + "".join(rows))
        outcome = tool("scaling", "plot", study, "--output", self.scratch / "page.html")
        self.assertRegex(outcome.out, r"\n  2 +150 +1\.50 +75\.0% ")
        self.assertEqual((self.scratch / "page.html").read_text().count("<img"), 3)

    def test_jobs_for_a_scheduler(self) -> None:
        outcome = self.jobs("strong", "--strong", "--ranks=2,8", "--job", SOURCES / "jobs/slurm-cpu.sh")
        self.assertRegex(outcome.out, r"ranks-8.sh +2 +2 .* 6\n")
        self.assertIn("sbatch ", (self.scratch / "strong/submit").read_text())
        self.assertIn("--run.save=false", (self.scratch / "strong/ranks-8.sh").read_text())

    def test_each_shipped_script_can_be_resized(self) -> None:
        sizes = {
            "slurm": ("--nodes=1\n#SBATCH --ntasks-per-node=2\n", "--nodes=3\n#SBATCH --ntasks-per-node=4\n"),
            "lsf": ('-n 2\n#BSUB -R "span.ptile=2', '-n 12\n#BSUB -R "span.ptile=4'),
            "pbs": ("select=1:.*mpiprocs=2", "select=3:.*mpiprocs=4"),
        }
        for scheduler, expected in sizes.items():
            for device in ("cpu", "gpu"):
                script = JobScript(SOURCES / f"jobs/{scheduler}-{device}.sh")
                self.assertEqual(script.options, ["--gpu"] * (device == "gpu"))
                self.assertGreater(script.threads, 1)
                for ranks, pattern in zip((2, 12), expected, strict=True):
                    text = script.rewritten(ranks, ["a b.ini", "run"])
                    self.assertTrue(re.search(pattern, text), text)
                    self.assertTrue(text.endswith("""train_and_resubmit "$lockstep" 'a b.ini' run\n"""))
                self.assertRaisesRegex(InputError, "do not fill nodes of 4", script.nodes, 6)

    def test_a_range_of_nodes_becomes_one_size(self) -> None:
        path = self.scratch / "range.sh"
        path.write_text((SOURCES / "jobs/slurm-cpu.sh").read_text().replace("--nodes=2", "--nodes=2-8"))
        self.assertIn("#SBATCH --nodes=3\n", JobScript(path).rewritten(12, ["a.ini", "run"]))

    def test_bad_input_writes_nothing(self) -> None:
        self.assert_refused(self.jobs("study", "--strong", "--ranks=1,2", "--model.heads=3"), "model.heads")
        self.assert_refused(self.jobs("study", "--strong", "--ranks=2"), "2 to 64")
        self.assert_refused(
            self.jobs("study", "--strong", "--ranks=1,2", "--job", INPUT), "not a training script"
        )
        self.assertFalse((self.scratch / "study").exists())
        self.assert_refused(self.jobs("..", "--strong", "--ranks=1,2"), "is not empty")
