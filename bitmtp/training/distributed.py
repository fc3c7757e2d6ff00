"""Our Lightning strategies, FSDP2 sharding, and helpers for tensors that may be sharded."""

import atexit
import time
from collections.abc import Iterable

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


class _StaysOnDevice(Strategy):
    """Stops Lightning from moving the module: it is built on its device, and need not be copied to the CPU after."""

    def model_to_device(self) -> None: ...

    def teardown(self) -> None: ...


class OneRank(_StaysOnDevice, SingleDeviceStrategy):
    num_nodes = num_processes = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.cluster_environment = LightningEnvironment()  # ignore any surrounding Slurm or MPI job

    def join(self) -> None: ...


class ManyRanks(_StaysOnDevice, DDPStrategy):
    """For both DDP and FSDP2. Lightning does not know the latents, so the module reduces or shards them itself."""

    def join(self) -> None:
        """Starts the process group early, since the ranks must agree on the run before `fit`."""
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
        else:
            # A Gloo thread that frees the last collective's tensors during Python's shutdown aborts the process.
            # PyTorch cannot join those threads once FSDP has used them, so give them time to finish first.
            atexit.register(time.sleep, 0.25)
        self.setup_distributed()

    def configure_ddp(self) -> None:
        """Does nothing: PyTorch's DDP wrapper would average the bfloat16 gradients, not the latents' fp32 ones."""


Ranks = OneRank | ManyRanks


def shard(network: nn.Module, layers: Iterable[nn.Module], device: torch.device) -> None:
    """Applies FSDP2: each rank keeps a shard of every tensor, and gathers a layer when it runs."""
    mesh = init_device_mesh(device.type, (get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in (*layers, network):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    # Layers are compiled inside FSDP's hooks, on gathered weights. If torch.compile saw this flag, it would make the
    # head size dynamic, which FlexAttention does not support.
    for part in network.modules():
        vars(part).pop("_is_fsdp_managed_module", None)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The unsharded tensor on rank 0, in host memory if it was sharded. Every rank must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    full = tensor.full_tensor()
    return full.cpu() if tensor.device_mesh.get_rank() == 0 else torch.empty(0)


def placed_like(target: Tensor, tensor: Tensor) -> Tensor:
    """A copy of an unsharded tensor, with the same device and sharding as `target`."""
    tensor = tensor.to(target.device, copy=True)
    if isinstance(target, DTensor):
        return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor
