"""Define `EngineBinding`: the reference through which data reaches the engine of its job."""

from typing import Self

from ooc.engine.base import Engine


class EngineBinding:
    """A reference to a job's engine. `engine` is None after the job has ended, and in a pickled or deep copy."""

    identity = None  # for `compute_digest`: all bindings have the same digest

    def __init__(self, engine: Engine | None = None) -> None:
        self.engine = engine

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def close(self) -> None:
        """Release the reference, so that results that outlive the job neither use nor retain its engine."""
        self.engine = None
