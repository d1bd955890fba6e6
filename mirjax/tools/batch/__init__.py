"""Runs the rows of a file through an engine, into JSON Lines that a later run can continue."""

from mirjax.tools.batch.generation import Chat, Generation, user_turn, wants_template
from mirjax.tools.batch.job import Job
from mirjax.tools.batch.output import Output
from mirjax.tools.batch.reading import FORMATS, read_rows
from mirjax.tools.batch.readouts import Embeddings, Scores
from mirjax.tools.batch.rows import Columns, Row
from mirjax.tools.batch.run import run_rows

__all__ = [
    "FORMATS",
    "Chat",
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
