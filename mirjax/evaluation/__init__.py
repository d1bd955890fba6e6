"""Importing this registers the model `mirjax` with lm-evaluation-harness. `docs/guides/evaluation.md` is its manual."""

import importlib.util

if importlib.util.find_spec("lm_eval") is None:
    raise ModuleNotFoundError("mirjax.evaluation needs lm-evaluation-harness; install mirjax[eval]", name="lm_eval")

from mirjax.evaluation.model import EvaluationError, MirjaxLM

__all__ = ["EvaluationError", "MirjaxLM"]
