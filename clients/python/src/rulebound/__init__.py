"""A client of Rulebound's services. The messages and stubs are in `rulebound.v1`."""

from rulebound.client import Client, counts
from rulebound.errors import RuleboundError

__all__ = ["Client", "RuleboundError", "counts"]
