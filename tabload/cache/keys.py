"""What a source and each step add to the key of a disk cache."""

from dataclasses import fields

from tabload.cache.fingerprint.walker import fingerprint, fingerprint_query
from tabload.errors import CacheError
from tabload.hashing import digest
from tabload.internals.polars import extract_functions
from tabload.io import LazySource
from tabload.plan.join import KeyedTable
from tabload.plan.map_batches import MapBatches
from tabload.plan.pushdown import PrunedFilter
from tabload.plan.step import Step
from tabload.plan.terms import Term
from tabload.table import Source


def source_key(source: Source, versioned: bool) -> str:
    """If the cache is `versioned`, a source whose changes cannot be seen counts by its address."""
    if isinstance(source, LazySource):
        return _query_key(source, versioned)
    try:
        return source.cache_key()
    except CacheError:
        if not versioned:
            raise
    return digest(source.address(), "").hex()


def _query_key(source: LazySource, versioned: bool) -> str:
    """A version stands in for the files even if they are known, so they may be touched."""
    query = source.query
    plan = "" if query is None else fingerprint_query(query)
    if versioned:
        return digest(source.address(), plan).hex()
    # A function may read anything, and inside a query it cannot be tried on a sample.
    is_plain = query is not None and plan and extract_functions(query)[1] == []
    files = source.files_key() if is_plain else None
    return source.cache_key() if files is None else digest(plan, files).hex()


def step_key(step: Step, versioned: bool) -> str:
    """If the cache is `versioned`, a function that cannot be fingerprinted counts by its code."""
    if isinstance(step, MapBatches) and step.version is not None:
        return digest(step.tag, repr(step.version)).hex()
    arguments = [step.open_conditions()] if isinstance(step, PrunedFilter) else step.arguments()
    return _key((step.tag, *map(_plain, arguments)), versioned)


def _key(value: object, versioned: bool) -> str:
    try:
        return fingerprint(value)
    except CacheError:
        if not versioned:
            raise
    if isinstance(value, tuple | list):  # one expression must not excuse its neighbours
        return digest(*(_key(part, versioned) for part in value)).hex()
    return fingerprint(value, lenient=True)


def _plain(argument: object) -> object:
    """As bare values, so that tabload's own code and version are no part of a key."""
    if isinstance(argument, KeyedTable):
        return argument.cache_key
    if isinstance(argument, tuple) and argument and isinstance(argument[0], Term):
        return [[getattr(term, field.name) for field in fields(term)] for term in argument]
    return argument
