"""Says what a stored result depended on, so that a sweep or `--resume` keeps it only while that is unchanged."""

from mirjax.tools.provenance.api import Dependencies, dependencies
from mirjax.tools.provenance.digests import digest, file_digest
from mirjax.tools.provenance.values import TYPE, describe, describe_program, reach

__all__ = ["TYPE", "Dependencies", "dependencies", "describe", "describe_program", "digest", "file_digest", "reach"]
