"""Fingerprints of a user's code and values: equal in every process, and different whenever their behaviour may be.

Sweeps, batch output, snapshots and disaggregated prefill all use these to tell whether two runs had the same function,
policy, logits processor or attention.
"""

from mirjax.fingerprint.bytecode import is_library, is_library_path, names_in
from mirjax.fingerprint.values import (
    TYPE,
    CodeFingerprint,
    bytes_digest,
    describe,
    digest,
    fingerprint_code,
    opaque_contents,
    qualified_name,
)

__all__ = [
    "TYPE",
    "CodeFingerprint",
    "bytes_digest",
    "describe",
    "digest",
    "fingerprint_code",
    "is_library",
    "is_library_path",
    "names_in",
    "opaque_contents",
    "qualified_name",
]
