"""Pickles without a version name this module."""

from rapt._paged.pickles import Record

Entry = Lease = Record
