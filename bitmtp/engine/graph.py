"""CUDA Graph capture."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Capture = Callable[[Callable], Callable]  # takes a function of tensors that stay in place, and returns one like it


@dataclass(frozen=True)
class Graph:
    recorded: torch.cuda.CUDAGraph
    run: Callable  # keeps its tensors alive
    result: Any

    def __call__(self) -> Any:
        self.recorded.replay()
        return self.result


class GraphPool:
    """Graphs that share the memory of their activations. Use what one returns before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool dies with its last graph

    def capture(self, run: Callable) -> Graph:
        """Records it without running it, so the requests that are under way do not move."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting another graph would spoil the capture
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                if collecting:
                    gc.enable()
                graph.capture_end()
        self._first = self._first or graph
        return Graph(graph, run, result)


def eager(run: Callable) -> Callable:
    """The `Capture` of a runtime without graphs."""
    return run


def graph_size(count: int) -> int:
    """Rounds up to one of few sizes, so that few graphs serve all: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ..."""
    step = 1 << max((count - 1).bit_length() - (2 if count > 16 else 0), 0)
    return -(-count // step) * step
