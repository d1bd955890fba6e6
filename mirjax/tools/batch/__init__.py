"""Offline batch inference: runs the rows of a file through an engine, into JSON Lines that `--resume` can continue."""

from mirjax.tools.batch.generation import Chat, Generation, user_turn, wants_template
from mirjax.tools.batch.grouped import Classifications, Embeddings, Scores
from mirjax.tools.batch.job import Job, run_rows
from mirjax.tools.batch.output import Output
from mirjax.tools.batch.reading import FORMATS, read_rows
from mirjax.tools.batch.rows import Columns, Row

__all__ = [
    "FORMATS",
    "Chat",
    "Classifications",
    "Columns",
    "Embeddings",
    "Generation",
    "Job",
    "Output",
    "Row",
    "Scores",
    "read_rows",
    "run_rows",
    "user_turn",
    "wants_template",
]
