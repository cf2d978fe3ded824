import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastload.cluster import rank
from fastload.hardware import allocator
from fastload.models import recomputing
from fastload.training.checkpoint.state_dict import whole_tensors
from fastload.training.monitoring.health import Health
from fastload.training.parallel.topology import Topology
from fastload.wording import worded
from tests.models.test_vit import small_model
from tests.training.learners import dinov2, from_set, random_batch, started_learner

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((str(operation), [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return operation(*args, **kwargs or {})


def take_step(train_step, step, poison=0.0):
    batch = random_batch(train_step, range(2, 6), step)
    batch.batch.global_crops.add_(poison)
    with Operations() as operations:
        measures = train_step.step(iter([batch]), 1, step)
    return operations.seen, dict(zip(train_step.measure_names, measures.tolist(), strict=True))


@pytest.mark.parametrize("centering", ["centering", "sinkhorn_knopp"])
def test_a_step_reads_nothing_back_and_keeps_its_shapes(centering):
    settings = from_set(f"loss.centering={centering}", "model.drop_path=0.3")
    train_step = started_learner(settings)
    _, *steps = (take_step(train_step, step)[0] for step in range(5))
    assert all(step == steps[0] for step in steps)
    assert any("addmm" in name for name, _ in steps[0])
    assert not [
        name
        for name, _ in steps[0]
        if any(word in name for word in ("local_scalar", "nonzero", "masked_select", "unique", "equal"))
    ]


def test_a_non_finite_step_changes_neither_student_nor_centres():
    settings = from_set("loss.centering=centering")
    train_step = started_learner(settings)
    assert take_step(train_step, 3)[1]["skipped"] == 0
    before = {name: tensor.clone() for name, tensor in whole_tensors(train_step)}
    assert take_step(train_step, 4, poison=torch.nan)[1]["skipped"] == 1
    assert all(
        torch.equal(t, before[name]) or (name.startswith("teacher") and t.isfinite().all())
        for name, t in whole_tensors(train_step)
    )


def test_a_step_keeps_its_pages_and_the_users_process_gets_them_back(monkeypatch):
    most_mapped_blocks, trim_threshold = -4, -1  # These are M_MMAP_MAX and M_TRIM_THRESHOLD in malloc.h.
    parameters, in_the_step, trims = {}, {}, []
    libc = SimpleNamespace(mallopt=parameters.__setitem__, malloc_trim=trims.append)
    monkeypatch.setattr(allocator, "_may_tune_malloc", lambda: True)
    monkeypatch.setattr(allocator, "_libc", lambda: libc)
    train_step = started_learner(from_set())
    train_step.method.model.register_forward_hook(lambda *_: in_the_step.update(parameters))
    rank.run_alone(lambda: train_step.step(iter([random_batch(train_step, range(2))]), 1, 0), None)
    assert (in_the_step[most_mapped_blocks], in_the_step[trim_threshold]) == (0, -1)
    assert min(parameters.values()) > 0
    assert trims == [0]


HEALTHY = {
    "step": 50,
    "world_size": 2,
    "teacher_entropy": 2.0,
    "prototypes_used": 90.0,
    "rank_data_wait": [0, 0],
    "rank_communication": [0.1, 0.1],
}


@pytest.mark.parametrize(
    ("symptom", "warning"),
    [
        ({}, None),
        ({"teacher_entropy": 5.54, "step": 3}, None),
        ({"teacher_entropy": 5.54}, "uniform"),
        ({"teacher_entropy": 0.01, "prototypes_used": 1.1}, "same prototype"),
        ({"rank_data_wait": [0, 0.4], "rank_communication": [0.45, 0.05]}, "Rank 1 waits for data 40%"),
        ({"rank_communication": [0.5, 0.55]}, "sync_every=8"),
        ({"rank_communication": [0.5, 0.05]}, "Rank 1 on node 1 is a straggler"),
    ],
)
def test_each_warning_is_given_once(symptom, warning):
    health = Health(dinov2(from_set(), 100), Topology(CPU, node_sizes=(1, 1)))
    given = [text for _ in range(20) for text in health.new_warnings(HEALTHY | symptom)]
    assert [warning in worded(text) for text in given] == [True] * bool(warning)


@pytest.mark.parametrize("ffn", ["mlp", "swiglu"])
def test_slim_blocks_keep_less_and_honour_hooks_and_swapped_layers(ffn):
    def run(model):
        torch.manual_seed(0)
        model.blocks[0].attn.proj = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh())
        model.blocks[1].norm2.register_forward_hook(lambda module, inputs, output: 2 * output)
        seen, crops = [], [torch.randn(200, 3, 8, 8)]

        def keep(tensor):
            seen.append(weakref.ref(saved := tensor.detach()))
            return saved

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            features = model(crops, masks=torch.eye(200, 4, dtype=torch.bool), patches=torch.arange(800))
        storages = [tensor.untyped_storage() for reference in seen if (tensor := reference()) is not None]
        kept_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        return torch.autograd.grad(features, list(model.parameters()), torch.randn_like(features)), kept_bytes

    plain, slim = small_model(ffn=ffn), small_model(ffn=ffn)
    recomputing.slim_blocks(slim)
    (expected, plain_bytes), (found, slim_bytes) = run(plain), run(slim)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert slim_bytes < 0.8 * plain_bytes
