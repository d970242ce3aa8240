"""Weight sync between PyTorch jobs, held to gathered tensors and PyTorch's own arithmetic."""

import os
import signal
import socket
import threading
import unittest
import uuid
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor
from dtensor.sync import Publisher, Subscriber
from dtensor.torch import _sync_tensors
from testing.hosts import ADDRESSES, Unavailable, enter, linked_hosts
from testing.torch_ranks import failure_of, on_ranks


def bits(tensor):
    return tensor.reshape(-1).contiguous().view(torch.uint8).tolist()


def two_groups(trainers):
    """The group of this rank's job."""
    ranks = list(range(dist.get_world_size()))
    groups = [dist.new_group(ranks[:trainers]), dist.new_group(ranks[trainers:])]
    return groups[dist.get_rank() >= trainers]


def in_blocks(weight, rows, columns):
    """torchao's recipe, block by block."""
    values = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    scales = torch.empty(-(-len(weight) // rows), -(-weight.shape[1] // columns))
    for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scale = (448.0 / weight[block].abs().max().double().clamp(min=1e-12)).float()
        values[block] = (weight[block].float() * scale).clamp(-448, 448).to(values.dtype)
        scales[i, j] = 1.0 / scale
    return values, scales


class Sync(unittest.TestCase):
    def setUp(self):
        self.name = uuid.uuid4().hex

    def test_fsdp2_with_tensor_parallelism_reaches_dtensors_at_each_step(self):
        def body(rank):
            group = two_groups(4)
            grid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
            line = DeviceMesh("cpu", [4, 5])
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7))
            seen = []
            if rank >= 4:
                into = {
                    name: distribute_tensor(each.bfloat16(), line, [Shard(-1)], src_data_rank=None)
                    for name, each in model.state_dict().items()
                }
                with Subscriber(self.name, into, group=group) as subscriber:
                    for _ in range(3):
                        step = subscriber.pull(timeout=60)
                        seen.append((step, [bits(each.full_tensor()) for each in into.values()]))
                        dist.barrier()
                return seen
            parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(model, mesh=grid["dp"])
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
            with Publisher(self.name, model.state_dict(), group=group) as publisher:
                for step in range(3):
                    whole = [each.full_tensor() for each in model.state_dict().values()]
                    seen.append((step, [bits(each.bfloat16()) for each in whole]))
                    publisher.publish(step)
                    model(torch.ones(5)).square().sum().backward()
                    optimizer.step()
                    dist.barrier()
            return seen

        first, *others = on_ranks(6, body, "gloo")
        self.assertNotEqual(first[0][1], first[1][1])
        self.assertEqual(others, [first] * 5)

    def test_experts_on_their_own_ranks_are_stacked_and_quantised_into_plain_tensors(self):
        torch.manual_seed(0)
        experts = [torch.randn(300, 256).mul(10.0**-n).bfloat16() for n in range(11)]
        experts[3][:128] = 0
        values, scales = map(
            torch.stack, zip(*(in_blocks(w, 128, 128) for w in experts), strict=True)
        )
        steps = [
            {"stack": "{p}.experts.{#}.w", "into": "{p}.experts.w"},
            {"quantize": "*.experts.w", "to": "e4m3", "block": [128, 128]},
        ]

        def body(rank):
            group = two_groups(3)
            pair = DeviceMesh("cpu", [0, 1])
            if rank < 3:
                # Two ranks cut some inside a block, and the third has the rest whole.
                own = {
                    f"mlp.experts.{n}.w": weight
                    if rank == 2
                    else distribute_tensor(weight, pair, [Shard(0)], src_data_rank=None)
                    for n, weight in enumerate(experts)
                    if (n < 6) == (rank < 2)
                }
                with Publisher(self.name, own, group=group) as publisher:
                    publisher.publish(1)
                    return dist.barrier()
            expected = {"mlp.experts.w": values, "mlp.experts.w_scale_inv": scales}
            expected = {name: each.chunk(2, 2)[rank - 3] for name, each in expected.items()}
            into = {name: torch.zeros_like(each) for name, each in expected.items()}
            Subscriber(self.name, into, layout="tp=2:S(2)", transform=steps, group=group).pull()
            dist.barrier()
            for name, tensor in into.items():
                self.assertTrue(tensor.view(torch.uint8).equal(expected[name].view(torch.uint8)))

        on_ranks(5, body)

    def test_every_dtype_and_tied_weights_in_a_process_with_no_group(self):
        dtypes = [torch.bool, torch.uint16, torch.complex64, torch.float8_e8m0fnu, torch.float64]
        trained = {str(each): torch.tensor([[1, 2], [4, 8]]).to(each) for each in dtypes}
        trained |= {"nested": {"scalar": torch.tensor(3), "empty": torch.ones(0, 2)}}
        trained["head"] = trained["embedding"] = torch.rand(4, 3)
        into = {str(each): torch.ones(2, 2).to(each).t() for each in dtypes}
        into |= {"nested.scalar": torch.tensor(0), "nested.empty": torch.ones(0, 2)}
        into["embedding"] = nn.Parameter(torch.zeros(4, 3))
        with Subscriber(self.name, into) as subscriber:
            with self.assertRaisesRegex(TimeoutError, "nobody publishes it"):
                subscriber.pull(timeout=0.01)
            self.assertIsNone(subscriber.version)
            with Publisher(self.name, trained) as publisher:
                publisher.publish(torch.tensor(7))
                self.assertEqual(subscriber.pull(), 7)
        self.assertEqual(subscriber.version, 7)
        for name in trained.keys() & into.keys():
            self.assertEqual(bits(into[name].detach()), bits(trained[name]))
        self.assertEqual(into["nested.scalar"], 3)
        # By which autograd knows that what it saved has changed.
        self.assertEqual(into["embedding"]._version, 1)
        self.assertIn("closed", failure_of(subscriber.pull))

    def test_tensors_out_of_the_engines_reach_go_through_host_memory(self):
        """As those on a GPU do."""
        self.enterContext(mock.patch.object(_sync_tensors, "is_in_reach", lambda _: False))
        trained = dict.fromkeys("ab", nn.Parameter(torch.rand(3, 5))) | {"c": torch.rand(3, 5)}
        with torch.inference_mode():
            into = {name: torch.zeros(5, 3, dtype=torch.float16).t() for name in "abc"}
        with Publisher(self.name, trained) as publisher, Subscriber(self.name, into) as subscriber:
            trained["a"].data = torch.rand(3, 5)
            publisher.publish(1)
            self.assertEqual(subscriber.pull(), 1)
            self.assertEqual(subscriber.stats.bytes_copied, 2 * 15 * 2)
            expected = {name: bits(each.detach().half()) for name, each in trained.items()}
            trained["a"].data.zero_()
            trained["c"][2, 4] = 1e9
            publisher.publish(2)
            self.assertIn("'c' holds 1e+09", failure_of(subscriber.pull))
            self.assertEqual(subscriber.version, 1)
            self.assertEqual({name: bits(each) for name, each in into.items()}, expected)
            trained["a"].data = torch.rand(1)
            self.assertIn("'a' has another shape", failure_of(lambda: publisher.publish(3)))

    def test_bad_input_is_named(self):
        weight = nn.Parameter(torch.ones(2))
        with Publisher(self.name, {"w": weight}) as publisher:
            publisher.publish(0)
            for call, words in [
                (lambda: Publisher("x", nn.Linear(1, 1)), "state_dict"),
                (lambda: Publisher("x", {"step": 3}), "'step' is not a tensor"),
                (lambda: Publisher("x", {"w": torch.ones(1, device="meta")}), "meta"),
                (lambda: Subscriber(self.name, {"w": torch.ones(3)}).pull(), "'w': the publisher"),
                (lambda: Subscriber(self.name, {"w": torch.ones(2)}).pull(-1), "timeout"),
            ]:
                self.assertIn(words, failure_of(call))
            weight.data = torch.zeros(2)
            self.assertIn("'w' has other memory", failure_of(lambda: publisher.publish(1)))

    def test_a_model_that_has_moved_is_not_taken_for_its_old_state_dict(self):
        def body(rank):
            sharded = fully_shard(nn.Linear(2, 4), mesh=DeviceMesh("cpu", [0, 1]))
            for model in (nn.Linear(2, 4), sharded):
                with Publisher(self.name, model.state_dict()) as publisher:
                    with Subscriber(self.name, model.state_dict()) as subscriber:
                        publisher.publish(1)
                        subscriber.pull()
                        dist.barrier()
                        model.half().float()
                        self.assertIn("has other memory", failure_of(subscriber.pull))
                        self.assertIsNone(subscriber.version)
                    self.assertIn("has other memory", failure_of(lambda: publisher.publish(2)))

        on_ranks(2, body, "gloo")

    def test_a_data_loaders_workers_keep_no_name_taken(self):
        with Publisher(self.name, {"w": torch.ones(1)}):
            loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
            self.assertEqual(len(list(loader)), 1)
        with Publisher(self.name, {"w": torch.ones(1)}) as publisher:
            publisher.publish(1)
            self.assertEqual(Subscriber(self.name, {"w": torch.ones(1)}).pull(), 1)

    @unittest.skipUnless(os.geteuid() == 0, "it needs root, to be another user")
    def test_another_user_gets_nothing_and_stray_connections_change_nothing(self):
        def own_rows(table, column):
            links = {str(each.resolve()).split("/")[-1] for each in Path("/proc/self/fd").iterdir()}
            rows = [line.split() for line in Path(table).read_text().splitlines()[1:]]
            return [row for row in rows if f"socket:[{row[column]}]" in links]

        def body(_):
            publisher = Publisher(self.name, {"w": torch.ones(3)}, meet="meet")
            publisher.publish(1)
            (name,) = {row[-1] for row in own_rows("/proc/net/unix", 6) if "-sync-" in row[-1]}
            (port,) = [row[1] for row in own_rows("/proc/net/tcp", 9) if row[3] == "0A"]
            stray = socket.create_connection(("127.0.0.1", int(port.split(":")[1], 16)))
            stray.sendall(bytes(range(256)) * 64)
            if os.fork() == 0:
                os.setuid(65534)
                other = socket.socket(socket.AF_UNIX)
                other.connect("\0" + name[1:])
                os._exit(len(other.recv(1)))
            self.assertEqual(os.wait()[1], 0)
            return Subscriber(self.name, {"w": torch.zeros(3)}, meet="meet").pull(10)

        self.assertEqual(on_ranks(1, body), [1])

    def test_with_no_snapshots_publish_waits_for_its_servers(self):
        trained, served = torch.arange(3e6), [torch.zeros(3_000_000) for _ in range(2)]
        threads = [threading.Thread(target=Subscriber(self.name, {"w": w}).pull) for w in served]
        with Publisher(self.name, {"w": trained}, snapshots=0, subscribers=2) as publisher:
            for thread in threads:
                thread.start()
            self.assertEqual(publisher.publish(1), 2)
        for thread, weight in zip(threads, served, strict=True):
            thread.join()
            self.assertTrue(weight.equal(trained))

    def test_a_pull_ends_at_ctrl_c_and_at_close(self):
        subscriber = Subscriber(self.name, {"w": torch.ones(1)})
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        self.assertRaises(KeyboardInterrupt, subscriber.pull, None)
        threading.Timer(0.2, subscriber.close).start()
        self.assertRaisesRegex(dtensor.Error, "closed", subscriber.pull, None)

    def test_replicas_on_another_host_share_one_transfer_and_then_only_changes(self):
        try:
            hosts = self.enterContext(linked_hosts())
        except Unavailable as reason:
            self.skipTest(str(reason))
        whole = torch.arange(4e6).view(2000, 2000)

        def body(rank):
            group = two_groups(1)
            pair = DeviceMesh("cpu", [1, 2])
            enter(min(rank, 1))
            os.environ["DTENSOR_SECRET"] = "only these two hosts know it"
            options = {"meet": f"tcp://{ADDRESSES[0]}:29400", "group": group}
            served = DTensor.from_local(torch.zeros(2000, 2000), pair, [Replicate()])
            side = (
                Subscriber(self.name, {"w": served}, **options)
                if rank
                else Publisher(self.name, {"w": whole}, **options)
            )
            carried = []
            for step in range(2):
                whole[:, ::50] += 1
                side.pull() if rank else side.publish(step)
                dist.barrier()
                carried.append(hosts.link_bytes())
                dist.barrier()
                self.assertTrue(rank == 0 or served.to_local().equal(whole))
            return carried

        first, second = on_ranks(3, body)[0]
        self.assertAlmostEqual(first / whole.nbytes, 1, delta=0.02)
        self.assertLess(second - first, whole.nbytes / 25)
