"""Plots runs of `grpo.py` that differ in their seed, and prints each one's gain with the mean and spread.

python experiments/recipes/grpo_plot.py --output=grpo.png runs/0 runs/1 runs/2
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from grpo_run import History, read_history
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def curve(history: History, metric: str) -> tuple[list[float], list[float]]:
    """The steps that measured the metric, and its values there."""
    records = [record for record in history if metric in record]
    return [record["step"] for record in records], [record[metric] for record in records]


def plot(histories: Mapping[Path, History]) -> Figure:
    """A panel for the training reward, and one for each of the task's metrics."""
    evaluation = next(iter(histories.values()))[0]
    titles = {"reward": "training reward"} | {name: f"held-out: {name}" for name in evaluation if name != "step"}
    figure = Figure(figsize=(3 * len(titles), 2.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharex=True, sharey=True)
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        for run, history in histories.items():
            axes.plot(*curve(history, metric), marker=".", label=str(run))
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 3, 5, 10], integer=True, nbins=5))
        axes.grid(alpha=0.3)
    panels[-1].legend(frameon=False, fontsize="small")
    return figure


def report(runs: Sequence[Path], output: Path) -> None:
    if output.suffix != ".png" or output.exists() or not output.parent.is_dir():
        raise app.UsageError(f"the output must be a new .png file in a folder that exists, but is {output}")
    histories, gains = {run: read_history(run) for run in runs}, []
    for run, history in histories.items():
        if not history:
            raise app.UsageError(f"{run} has no checkpoint; give a folder that was the --output of grpo.py")
        steps, accuracies = curve(history, "accuracy")
        gains.append(accuracies[-1] - accuracies[0])
        print(f"{run}: accuracy {accuracies[0]:.3f} at first, and {accuracies[-1]:.3f} at step {steps[-1]}")
    if len(gains) > 1:
        print(f"mean gain {np.mean(gains):.3f}, with a standard deviation of {np.std(gains, ddof=1):.3f} over runs")
    plot(histories).savefig(output, dpi=100)


def main(arguments: list[str]) -> None:
    if not arguments[1:]:
        raise app.UsageError("there is nothing to plot; give the folder of each run")
    logging.set_verbosity(logging.WARNING)
    report([Path(run) for run in arguments[1:]], Path(flags.FLAGS.output).expanduser())


if __name__ == "__main__":
    flags.DEFINE_string("output", None, "A new PNG file.", required=True)
    app.run(main)
