"""Local tasks for lm-evaluation-harness, and what its transformers model makes of them."""

import contextlib
import json
import os
from unittest import mock

from support.judge import needs_torch

# Without this, datasets reports each load of its JSON reader to a server.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


def write_task(folder, name, rows, shots=(), **config):
    """JSON is YAML too. Rewriting a task changes its rows."""
    files = {}
    for split, own in {"test": rows, "train": shots}.items():
        if own:
            files[split] = str(folder / f"{name}.{split}.jsonl")
            (folder / f"{name}.{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    splits = {"test_split": "test"} | ({"fewshot_split": "train", "num_fewshot": 2} if shots else {})
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | splits | config))


@contextlib.contextmanager
def quick_harness():
    """It would take seconds to index its thousands of tasks, and to list the installed packages."""
    import lm_eval.evaluator
    from lm_eval.tasks import TaskManager

    build = TaskManager.__init__
    with (
        mock.patch.object(TaskManager, "__init__", lambda *a, **k: build(*a, **k | {"include_defaults": False})),
        mock.patch.object(lm_eval.evaluator, "add_env_info"),
    ):
        yield


def evaluate(model, folder, tasks, **options):
    """For each task, its metrics and each sample's responses."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    with quick_harness():
        manager = TaskManager(include_path=folder)
        found = lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)
    return {
        task: (
            {name.split(",")[0]: value for name, value in found["results"][task].items() if _is_metric(name)},
            [response for sample in found["samples"][task] for each in sample["resps"] for response in each],
        )
        for task in tasks
    }


def _is_metric(name):
    return "," in name and "stderr" not in name


def _transformers_model(checkpoint, arguments):
    from lm_eval.models.huggingface import HFLM

    model = HFLM(str(checkpoint), device="cpu", dtype="float32", **arguments)
    model.get_model_info = dict  # It would ask the hub about the folder.
    return model


@needs_torch
def evaluate_transformers(checkpoint, folder, tasks, arguments=None, **options):
    return evaluate(_transformers_model(checkpoint, arguments or {}), folder, tasks, **options)


def ask(model, kind, requests):
    from lm_eval.api.instance import Instance

    return getattr(model, kind)([Instance(kind, {}, each, index) for index, each in enumerate(requests)])


@needs_torch
def ask_transformers(checkpoint, arguments, requests):
    """`requests` has a list for each kind."""
    model = _transformers_model(checkpoint, arguments)
    return {kind: ask(model, kind, each) for kind, each in requests.items()}
