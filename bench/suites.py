"""The suites that set dtensor beside its peers: who runs, and what is compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bench.programs import SMOLLM2, Command, bare, download, mpi, ours, python, script, with_wheel

SIDES = ["32", "512", "4096"]
SIZES = ["4 KiB", "1 MiB", "64 MiB"]
ALL_SIDES = ["32", "128", "512", "1024", "4096"]
ALL_SIZES = ["4 KiB", "64 KiB", "1 MiB", "4 MiB", "64 MiB"]


@dataclass(frozen=True)
class Comparison:
    """A ratio is the peer's time over ours. The targets are the least that we aim for."""

    work: str
    peer: str
    # For the geometric mean of the work's cases, and for each case.
    mean_target: float | None = None
    case_target: float | None = None
    ours: str = "dtensor"


@dataclass(frozen=True)
class Suite:
    # One round runs each in turn.
    commands: Callable[[], Sequence[Command]]
    comparisons: Sequence[Comparison]
    # How far the contenders' digests of a result may differ, as a fraction, by case.
    tolerances: Mapping[str, float] = field(default_factory=dict)
    needs_root: bool = False


def in_turns(sides: Sequence[str], commands: Callable[[str], list[Command]]) -> list[Command]:
    """A virtual machine's cores share a cache in one second and not in the next, which halves a
    small move's time. So its contenders take many short turns."""
    return [
        command
        for side in sides
        for _ in range(5 if int(side) <= 1024 else 1)
        for command in commands(side)
    ]


def generation_commands() -> list[Command]:
    folder = download("openai-community/gpt2")
    return [ours("generation", folder), python("torch_models", "generation", folder), bare()]


SUITES = {
    "redistribute": Suite(
        lambda: [
            *in_turns(
                SIDES,
                lambda side: [
                    *([ours("prepared", side)] if side == SIDES[0] else []),
                    bare(side),
                    ours("cases", side),
                    mpi(side),
                    ours("avx2", side),
                ],
            ),
            python("torch_moves", "cases", *SIDES),
            python("jax_moves", *SIDES),
        ],
        [
            Comparison("4 KiB", "Open MPI", 1.5),
            Comparison("1 MiB", "Open MPI", 2.5, 1.5),
            Comparison("64 MiB", "Open MPI", 3, 1.5),
            *(Comparison(size, "Open MPI, tuned") for size in SIZES),
            *(
                Comparison(size, peer, None if size == "4 KiB" else target)
                for peer, target in [("PyTorch", 12), ("JAX", 8), ("bare loop", 1 / 1.2)]
                for size in SIZES
            ),
            Comparison("4 KiB", "bare loop", 1 / 1.25, ours="dtensor, prepared"),
            Comparison("4 KiB", "Open MPI", 1.5, ours="dtensor, prepared"),
            Comparison("4 KiB", "Open MPI, tuned", ours="dtensor, prepared"),
            *(Comparison(size, "Open MPI", 1, ours="dtensor, AVX2") for size in SIZES),
            *(Comparison(size, "Open MPI, tuned", ours="dtensor, AVX2") for size in SIZES),
        ],
    ),
    "callers-memory": Suite(
        lambda: in_turns(
            ALL_SIDES,
            lambda side: [
                bare("buffered", side),
                ours("callers-memory", side),
                *([ours("prepared", side)] if side == SIDES[0] else []),
                mpi(side),
            ],
        ),
        [
            *(
                Comparison(size, peer, means.get(size), case_target, "dtensor, caller's memory")
                for peer, means, case_target in [
                    ("Open MPI, tuned", {"1 MiB": 1.5, "64 MiB": 2}, 1),
                    ("bare loop, buffered", {}, None),
                ]
                for size in ALL_SIZES
            ),
            Comparison("4 KiB", "Open MPI, tuned", None, 1, "dtensor, caller's memory, prepared"),
        ],
    ),
    "awkward": Suite(
        lambda: [ours("awkward"), bare("4096")],
        [Comparison("awkward", "bare loop", case_target=1 / 2)],
    ),
    "crowded": Suite(
        lambda: [ours("crowded"), python("torch_moves", "crowded")],
        [
            *(
                Comparison(f"{ranks} ranks, {size} MiB", "PyTorch", 10)
                for ranks in (4, 8)
                for size in (1, 16)
            ),
            # A twentieth of a core.
            Comparison("waiting", "the wait", case_target=20),
        ],
    ),
    "state-dict": Suite(
        lambda: [ours("state-dict"), python("torch_moves", "state-dict")],
        [Comparison("state dict", "PyTorch", case_target=15)],
    ),
    "operator": Suite(
        lambda: [ours("operator"), python("torch_models", "operator")],
        [Comparison("operator", "PyTorch", case_target=10)],
    ),
    "training": Suite(
        lambda: [ours("training"), python("torch_models", "training")],
        [
            Comparison("training, hidden 512", "PyTorch", case_target=2),
            Comparison("training, hidden 512", "PyTorch", ours="only the matmuls"),
            Comparison("training, hidden 2048", "PyTorch", case_target=1),
        ],
        # A step's loss, times the norm of the input's gradient. bf16 has 8 bits.
        tolerances={"f32": 1e-4, "bf16": 2**-7},
    ),
    "experts": Suite(
        lambda: [ours("experts"), python("torch_long_models", "experts")],
        [
            Comparison("experts", "PyTorch", case_target=2),
            Comparison("experts", "PyTorch", ours="no routing"),
        ],
        tolerances={"width 192": 1e-4, "width 1408": 1e-4},
    ),
    "attention": Suite(
        lambda: [ours("attention"), python("torch_long_models", "attention")],
        [
            Comparison("attention", "PyTorch", case_target=1),
            Comparison("attention", "dtensor, one rank", case_target=1 / 0.6, ours="dtensor, cp=2"),
        ],
        tolerances={"8,192 tokens": 1e-4},
    ),
    "pipeline": Suite(
        lambda: [ours("pipeline"), python("torch_long_models", "pipeline")],
        [
            Comparison("pipeline", "PyTorch"),
            Comparison("pipeline", "the ideal schedule", case_target=1 / 1.1),
        ],
        tolerances={"2 stages, 8 microbatches": 1e-4},
    ),
    "checkpointing": Suite(
        lambda: [ours("checkpointing", download(SMOLLM2))],
        [Comparison("checkpointing", "dtensor, without", case_target=1 / 1.4)],
    ),
    "torch-collectives": Suite(
        lambda: [with_wheel("wheel_collectives", "gloo")],
        [
            Comparison(size, "gloo", target, target, contender)
            for contender in ("dtensor", "dtensor, arena")
            for size, target in zip(SIZES, (15, 5, 3), strict=True)
        ],
    ),
    "torch-all-reduce": Suite(
        lambda: [with_wheel("wheel_collectives", "deepspeed")],
        [
            Comparison("all-reduce", "DeepSpeed", case_target=1),
            Comparison("all-reduce", "DeepSpeed", ours="dtensor, by torch.distributed"),
        ],
    ),
    "torch-moves": Suite(
        lambda: [with_wheel("wheel_moves", "backend")],
        [Comparison("five moves, 64 MiB", "PyTorch", 8)],
    ),
    "torch-moves-on-gloo": Suite(
        lambda: [with_wheel("wheel_moves", "gloo")],
        [Comparison("2x2 on gloo, 16 MiB", "PyTorch", 2.2, 0.9)],
    ),
    "torch-llama": Suite(
        lambda: [with_wheel("wheel_models", "llama")],
        [
            Comparison("an FSDP2 step", "gloo", case_target=1.2),
            Comparison("a tensor-parallel token", "gloo", case_target=2),
            Comparison("a tensor-parallel token", "gloo", ours="no communication"),
            Comparison(
                "a tensor-parallel token", "gloo", case_target=2, ours="dtensor, accelerated"
            ),
        ],
    ),
    "torch-checkpoints": Suite(
        lambda: [with_wheel("wheel_models", "dcp")],
        [
            Comparison("saving", "PyTorch", case_target=2),
            Comparison("saving", "plain files"),
            Comparison("loading on another mesh", "PyTorch", case_target=3),
            Comparison("loading on another mesh", "plain files"),
        ],
    ),
    "sync": Suite(
        lambda: [with_wheel("wheel_sync", "host")],
        [
            Comparison("one host", "DCP in memory", case_target=5),
            Comparison("one host", "gather and broadcast", case_target=5),
            Comparison("one host", "bare copies", case_target=1 / 1.3),
        ],
    ),
    "sync-link": Suite(
        lambda: [with_wheel("wheel_sync", "link")],
        [
            Comparison("2 Gbit/s", "the link", case_target=0.9),
            Comparison("2 Gbit/s", "dtensor", case_target=8, ours="dtensor, 2% changed"),
            Comparison(
                "replicas",
                "dtensor, one replica",
                case_target=1 / 1.2,
                ours="dtensor, four replicas",
            ),
        ],
        needs_root=True,
    ),
    "s3": Suite(
        lambda: [script("s3", "times")],
        [
            *(
                Comparison(work, "rclone", case_target=1 / 1.2)
                for work in ("S3 to disk", "disk to S3")
            ),
            Comparison("resuming at 90%", "dtensor, the whole", case_target=5),
        ],
    ),
    "overlap": Suite(lambda: [ours("overlap")], [Comparison("shared memory", "dtensor, blocking")]),
    "slow-link": Suite(
        lambda: [script("slow_link", *ours("overlap-across-hosts"))],
        [Comparison("2 Gbit/s link", "dtensor, blocking")],
        needs_root=True,
    ),
    "between-hosts": Suite(
        lambda: [script("between_hosts")],
        [
            Comparison(f"{place}, {work}", peer, mean_target, case_target, f"dtensor, {backend}")
            for place in ("4x1", "2x2")
            for work, peer, mean_target, case_target in [
                ("all pairs, 4 MiB", "PyTorch", 2, None),
                ("all pairs, 4 MiB", "the estimate", None, 0.75),
                ("4 KiB", "Open MPI", None, 0.95),
                ("64 MiB", "Open MPI", None, 0.95),
                ("64 MiB", "the link", None, 0.9),
                ("64 MiB", "bare TCP", None, None),
                ("state dict", "PyTorch", None, None),
                ("between meshes", "the link", None, 0.9),
                ("between meshes", "bare TCP", None, None),
            ]
            for backend in ("ucx", "mpi")
        ]
        + [
            Comparison(f"{place}, 4 KiB", "Open MPI", None, 0.95, f"dtensor, {backend}, prepared")
            for place in ("4x1", "2x2")
            for backend in ("ucx", "mpi")
        ]
        + [
            Comparison("4x1, 4 KiB", "Open MPI", ours="bare messages"),
            Comparison("4x1, all pairs, 4 MiB", "the estimate", ours="bare messages"),
            Comparison("4x1, 64 MiB", "the link", ours="bare messages"),
            Comparison("2x2, 64 MiB", "the link", ours="bare messages"),
        ],
        needs_root=True,
    ),
    "networks": Suite(
        lambda: [script("networks")],
        [
            Comparison(f"{size}, {link}", "dtensor, mpi", 1 / 1.1, 1 / 1.1, ours="dtensor, ucx")
            for link in ("unlimited link", "2 Gbit/s")
            for size in ("1 MiB", "64 MiB")
        ],
        needs_root=True,
    ),
    "generation": Suite(
        generation_commands,
        [
            Comparison("generation", "transformers"),
            Comparison("generation", "transformers", ours="dtensor, tp=1, 2 threads"),
            Comparison("generation", "transformers", ours="dtensor, tp=1, 1 thread"),
            Comparison("generation", "reading the weights"),
        ],
    ),
    "float8": Suite(
        lambda: [ours("float8"), python("torch_models", "float8")],
        [
            Comparison("float8", "memcpy", case_target=1 / 2),
            Comparison("float8", "PyTorch", case_target=3),
        ],
    ),
}
