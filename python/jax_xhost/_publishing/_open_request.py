"""The destinations of a fetch without a template, made for the version that it is given."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._publishing._fetch_request import FetchRequest
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._subscriber_loop import SubscriberLoop


class OpenRequest:
    """It stands in for a `FetchRequest`, and makes another whenever the published tree changes."""

    bases = ()  # New memory holds no earlier version.

    def __init__(
        self,
        loop: SubscriberLoop,
        make_dsts: Callable[[m.Contents], Any],
        budget: float,
        prefix: str = "",
    ) -> None:
        """It takes the paths that start with `prefix`, and `make_dsts` must give just those."""
        self.selection, self.prefix = m.Selection((m.Part(()),), (), float(budget)), prefix
        self.on_gpu = _compat.platform_of(jax.local_devices()[0]) == "cuda"
        self._loop, self._make_dsts = loop, make_dsts
        self.contents = m.Contents()  # Of the version that it was last given.
        self._request: Future[FetchRequest] | None = None

    def prepare_for(self, contents: m.Contents) -> None:
        """The loop may not wait, so a worker calls the user's function, compiles and allocates."""
        if self._request and contents.digest == self.contents.digest:
            return
        self.contents, self._request = contents, Future()
        request = self._request

        def make() -> None:
            try:
                dsts, budget = self._make_dsts(contents), self.selection.budget
                made = FetchRequest(dsts, None, 0, budget, lambda _: None, self._loop.provenance)
                request.set_result(made)
            except BaseException as error:  # Not even the user's SystemExit is to end a worker.
                request.set_exception(error.with_traceback(None))
            self._loop.reactor.wake()

        self._loop.data_links.submit(make)

    def is_ready(self) -> bool:
        """Also before its first version, when it has nothing to wait for, and if making failed."""
        if not self._request:
            return True
        return self._request.done() and bool(self.error() or self._made().is_ready())

    def error(self) -> BaseException | None:
        """Why the destinations could not be made. Ask once it is ready."""
        return self._request.exception(timeout=0) if self._request else None

    def slots(self, paths: Sequence[str]) -> dict[str, Any]:
        return self._made().slots(paths)

    def put_back(self, leaves: dict[str, Any] | None) -> None:
        if not leaves:
            return
        # A relay may keep a NumPy scalar as an array, or the reverse.
        scalars = {leaf.path for leaf in self.contents.leaves if leaf.kind == "scalar"}
        as_published = {
            path: np.asarray(leaf)[()] if path in scalars else np.asarray(leaf)
            for path, leaf in leaves.items()
            if isinstance(leaf, np.ndarray | np.generic)
        }
        self._made().put_back(leaves | as_published)

    def to_lend(self, paths: Sequence[str]) -> dict[str, Any]:
        return self._made().to_lend(paths)

    def claimed(self, paths: Sequence[str]) -> dict[str, Any]:
        return self._made().claimed(paths)

    def note_origin(self, stamp: int) -> None:
        self._made().note_origin(stamp)

    def tree(self, whole: bool) -> Any:
        """The user has given no destinations, so a fetch that fails hands none back."""
        return self._made().tree(whole=True) if whole else None

    def _made(self) -> FetchRequest:
        assert self._request
        return self._request.result(timeout=0)
