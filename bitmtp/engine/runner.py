"""The device's side of the scheduler: the KV cache's memory, and the compiled and captured passes over it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from weakref import WeakKeyDictionary

import torch

from bitmtp.devices import clock, free_memory
from bitmtp.engine.costs import CostModel
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Capture, GraphPool, eager, graph_size
from bitmtp.engine.modes import MAX_ROWS, Mode
from bitmtp.engine.passes import Report, make_pass, make_rules, make_tree_pass
from bitmtp.engine.prefill import Chunk, PrefillPass
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Stages
from bitmtp.engine.slots import Batch, BatchSlots
from bitmtp.engine.transformer import Transformer
from bitmtp.kernels.operands import PAGE, lanes
from bitmtp.models.model import Drafting, block_size_of

MAX_PREFILL_ROWS = {"cuda": 2048, "cpu": 512}
SHARE_OF_FREE_MEMORY = 0.8  # the most that the KV cache takes; the rest is for activations


class Runner:
    def __init__(
        self, transformer: Transformer, drafter: DraftModel | None, drafting: Drafting | None, runtime: Runtime
    ) -> None:
        self.transformer, self.drafter, self.drafting, self.runtime = transformer, drafter, drafting, runtime
        self.device, self.segment = transformer.device, transformer.kernels.SEGMENT
        self.on_gpu, self.max_prefill_rows = self.device.type == "cuda", MAX_PREFILL_ROWS[self.device.type]
        self.costs = CostModel(self.on_gpu, transformer.architecture.parameters, transformer.ternary)
        self._table_width = (transformer.architecture.context + MAX_ROWS) // PAGE // 4 * 4 + 4  # rows stay aligned
        self._prefill_sizes = self.pass_sizes(self.max_prefill_rows // self.segment)
        self._setup_seconds = 0.0
        self._compiled: set[tuple] = set()
        self.cache = transformer.new_cache(1)
        self.page_bytes = self.cache.layers.nbytes
        self.forget_passes()

    def prefill(self, chunks: Sequence[Chunk], rows: int) -> None:
        """Launch one pass over these chunks."""
        segments, with_drafter = rows // self.segment, any(chunk.request.with_drafter for chunk in chunks)
        key = graph_size(segments) if self.runtime.graphs else segments, with_drafter
        if key not in self._prefills:
            with self._setting_up():
                self._prefills[key] = self._make_prefill(*key, self._capture)
        self._prefills[key].launch(chunks)

    def decode(self, slots: BatchSlots, size: int, mode: Mode, stages: Stages) -> Report:
        """Launch a pass over the first `size` batch slots. Returns its report, which is on its way to the host."""
        passes = self._passes.setdefault(slots, {})
        if (run := passes.get((size, mode, stages))) is None:
            with self._setting_up():
                run = passes[size, mode, stages] = self._make_pass(slots.first(size), mode, stages, self._capture)
        return run().to_host()

    def record_event(self) -> Callable[[], None]:
        """Returns a function that waits for all work launched so far."""
        return torch.cuda.current_stream().record_event().synchronize if self.on_gpu else lambda: None

    def compile(self, passes: Sequence[tuple[Mode, int, Stages]], with_drafter: bool) -> None:
        """Compile side by side the kernels of prefill, and of these decoding passes: a mode, a size and stages each."""
        prefills = {(segments, with_drafter) for segments in self._prefill_sizes} - self._compiled
        decodes = set(passes) - self._compiled

        def run_idle() -> None:
            for segments, _ in prefills:
                self._make_prefill(segments, with_drafter, eager).launch([])
            for mode, size, stages in decodes:
                self._make_pass(self.new_slots(size).first(size), mode, stages, eager)()

        if prefills or decodes:
            with self._setting_up():
                self.transformer.kernels.compile_ahead(run_idle)
            self._compiled |= prefills | decodes

    def pass_size(self, count: int, most: int) -> int:
        """For `count` sequences. On a GPU, idle ones ride along. On a CPU, every row costs."""
        return min(graph_size(count), most) if self.on_gpu else count

    def pass_sizes(self, most: int) -> set[int]:
        """Those that may compile to different kernels."""
        return {self.pass_size(count, most) for count in range(1, most + 1)} if self.on_gpu else {1}

    def mode_at(self, mode: Mode, size: int) -> Mode:
        """As a pass over `size` batch slots runs it. A lossless mode's tokens do not depend on its rows."""
        if not mode.adapts:
            return mode
        rows = self.costs.default_rows(size, mode.source)
        return mode.model_copy(update={"rows": rows}) if rows > 1 else mode.without_drafts()

    def new_slots(self, size: int) -> BatchSlots:
        context = self.transformer.config.hidden_size if self.drafter else 0
        step_device = self.device if self.runtime.device_step else torch.device("cpu")
        return BatchSlots(
            size, lanes(block_size_of(self.drafting)), self._table_width, context, self.device, step_device
        )

    def free_pages(self) -> int:
        """How many more the device's memory could spare."""
        return int(SHARE_OF_FREE_MEMORY * free_memory(self.device)) // self.page_bytes

    def resize_cache(self, pages: int, keep: bool) -> None:
        """To `keep` the content takes room for both the old cache and the new."""
        with self._setting_up():
            self.forget_passes()  # they point into the old cache
            old = self.cache = self.cache if keep else self.transformer.new_cache(1)
            torch.cuda.empty_cache()
            self.cache = self.transformer.new_cache(pages)
            self.cache.layers[:, : len(old.tokens)], self.cache.tokens[: len(old.tokens)] = old.layers, old.tokens
            del old
            torch.cuda.empty_cache()

    def forget_passes(self) -> None:
        self._passes: WeakKeyDictionary[BatchSlots, dict[object, Callable[[], Report]]] = WeakKeyDictionary()
        self._prefills: dict[tuple[int, bool], PrefillPass] = {}
        self._capture: Capture = GraphPool(self.device).capture if self.runtime.graphs else eager

    def on_device(self) -> torch.cuda.device:
        """Makes its GPU, if it has one, the calling thread's."""
        return torch.cuda.device(self.device if self.on_gpu else -1)

    def now(self) -> float:
        """A clock that stands still during set-up, so that no request is charged for compiling or capturing."""
        return perf_counter() - self._setup_seconds

    def _make_prefill(self, segments: int, with_drafter: bool, capture: Capture) -> PrefillPass:
        drafter = self.drafter if with_drafter else None
        return PrefillPass(self.transformer, drafter, self.cache, segments, self._table_width, capture)

    def _make_pass(self, batch: Batch, mode: Mode, stages: Stages, capture: Capture) -> Callable[[], Report]:
        if mode.source == "masks":
            rules = make_rules(mode, self.drafting)
            return make_pass(self.transformer, self.cache, batch, rules, stages, self.runtime, capture)
        drafter = self.drafter if mode.source == "drafter" else None
        return capture(make_tree_pass(self.transformer, drafter, self.cache, batch, mode.width(1), stages))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        start = clock(self.device)
        yield
        self._setup_seconds += clock(self.device) - start
