"""CUDA Graph capture."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Graph(Generic[T]):
    """A function of tensors that stay in place, recorded once and then replayed."""

    def __init__(self, run: Callable[[], T]) -> None:
        self._run = run  # keeps those tensors alive
        run()  # kernels cannot be compiled during a capture
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self._result = run()

    def __call__(self) -> T:
        self._graph.replay()
        return self._result
