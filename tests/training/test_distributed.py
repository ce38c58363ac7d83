"""Two real processes on gloo, over loopback."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxq
from tests.support import SmallResNet, images, sqnr

TRAINING = [{}, {"scales": "averaged", "batch_norm": "updated"}]


def problem():
    torch.manual_seed(0)
    return SmallResNet(8), images(12)


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, batches = problem()
    shard, found = (batches[:9], batches[9:])[rank], {}
    for name, options in {
        "fast": {"effort": "fast"},
        "mse": {"effort": "fast", "ranges": "mse"},
        "best": {"effort": "best", "scheme": "w4a4", "steps": 5},
        "budget": {"scheme": "w3a8", "min_sqnr": 35},
    }.items():
        found[name] = fxq.quantize(model, shard, **options).state_dict()
    found["empty"] = fxq.quantize(model, (batches, [])[rank], effort="fast").state_dict()
    try:
        fxq.quantize(model, [batch * (1, torch.nan)[rank] for batch in shard])
    except fxq.FxqError as error:
        found["refusal"] = str(error)
    for index, options in enumerate(TRAINING):
        trainable = fxq.prepare_qat(model, shard, effort="fast", **options)
        parallel = nn.parallel.DistributedDataParallel(trainable)
        step(parallel, batches[rank::2][:3])
        found[f"trained {index}"] = dict(trainable.named_parameters()) | trainable.quantizers.state_dict()
    found["sharded"] = train_sharded(model, batches, rank, folder)
    torch.save(found, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def train_sharded(model, batches, rank, folder):
    """Two steps, a checkpoint, and a third step in another model."""

    def sharded():
        trainable = fxq.prepare_qat(model, batches[rank::2], effort="fast")
        fully_shard(trainable.model.block, mesh=(mesh := init_device_mesh("cpu", (2,))))
        return fully_shard(trainable, mesh=mesh)

    step(first := sharded(), batches[rank::2][:2])
    checkpoint.save(get_model_state_dict(first), checkpoint_id=f"{folder}/sharded")
    checkpoint.load(state := get_model_state_dict(second := sharded()), checkpoint_id=f"{folder}/sharded")
    set_model_state_dict(second, state)
    step(second, batches[rank::2][2:3])
    return {
        "head": second.model.head.weight.full_tensor(),
        "deployed": second.graph(batches[0]),
        "eval": second.eval()(batches[0]),
    }


def step(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    torch.multiprocessing.spawn(work, (folder := tmp_path_factory.mktemp("ranks"),), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_ranks_with_unequal_shards_calibrate_and_train_as_one(ranks):
    for name in ranks[0].keys() - {"refusal"}:
        torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0, msg=name)
    assert all("NaN" in rank["refusal"] for rank in ranks)

    model, batches = problem()
    for name, options in {"fast": {}, "empty": {}, "mse": {"ranges": "mse"}}.items():
        alone = fxq.quantize(model, batches, effort="fast", **options).state_dict()
        torch.testing.assert_close(ranks[0][name], alone, rtol=0, atol=0)

    alone = fxq.prepare_qat(model, batches, effort="fast")
    step(alone, [torch.cat(batches[index : index + 2]) for index in (0, 2, 4)])
    moved = [
        weight - model.head.weight for weight in (alone.model.head.weight, ranks[0]["trained 0"]["model.head.weight"])
    ]
    assert sqnr(*moved) > 40
    sharded = ranks[0]["sharded"]
    assert sqnr(moved[0], sharded["head"] - model.head.weight) > 40 and sqnr(sharded["eval"], sharded["deployed"]) > 50
