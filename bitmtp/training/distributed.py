"""Lightning's strategies as we use them, FSDP2, and tensors that may or may not be sharded by it."""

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
    """Our modules are built on their device, and saved from it. Lightning would copy all to the host at the end."""

    def model_to_device(self) -> None: ...

    def teardown(self) -> None: ...


class OneRank(_StaysOnDevice, SingleDeviceStrategy):
    num_nodes = num_processes = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.cluster_environment = LightningEnvironment()  # and not the Slurm or MPI job that it may find itself in

    def join(self) -> None: ...


class ManyRanks(_StaysOnDevice, DDPStrategy):
    """For DDP and FSDP2 alike. The module reduces or shards its own state, as Lightning knows nothing of latents."""

    def join(self) -> None:
        """Lightning would connect the ranks only in `fit`, and they must agree on the run before that."""
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
        self.setup_distributed()

    def configure_ddp(self) -> None:
        """PyTorch's wrapper would average the network's bfloat16 gradients, and not the latents' fp32 ones."""


Ranks = OneRank | ManyRanks


def shard(network: nn.Module, layers: Iterable[nn.Module], device: torch.device) -> None:
    """Each rank keeps some rows of every tensor, and gathers a layer when it runs."""
    mesh = init_device_mesh(device.type, (get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in (*layers, network):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    # Layers are compiled inside FSDP's hooks, on whole weights. Told of FSDP, the compiler would take their head size
    # for a variable, which FlexAttention cannot have.
    for part in network.modules():
        vars(part).pop("_is_fsdp_managed_module", None)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The whole tensor on the first rank, in host memory if it was sharded. Every rank must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    full = tensor.full_tensor()
    return full.cpu() if tensor.device_mesh.get_rank() == 0 else torch.empty(0)


def placed_like(target: Tensor, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor, on the target's device and sharded as it is."""
    tensor = tensor.to(target.device, copy=True)
    if isinstance(target, DTensor):
        return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor
