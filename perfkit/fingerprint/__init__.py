"""Fingerprints of code: digests that change when its behaviour may have.

A fingerprint is the same on every machine and in every folder. It covers a function's syntax tree
and, in turn, every value, module and source file that the function reaches. It ignores comments,
docstrings, layout and error messages. Installed libraries count by name only.

An object can say what defines it, by a method or attribute `__fingerprint__()`.
"""

import uuid

from perfkit.fingerprint.walk import Trace, is_comparable, trace

__all__ = ["Trace", "fingerprint", "is_comparable", "trace"]


def fingerprint(*values: object, follow: str | None = None) -> str:
    """The digest of `trace`. If something cannot be followed, it differs from every other one."""
    found = trace(*values, follow=[follow] if follow else [])
    return uuid.uuid4().hex if found.opaque else found.digest
