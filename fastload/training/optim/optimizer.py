"""What all optimisers share: groups, the loss scale, clipping and skipping, with no host synchronisation.

torch's own optimisers make several launches for each group of parameters, and layer-wise decay makes about thirty
groups. Here each row of the flat vector looks up its group's rate, so that one pass serves all groups.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from fastload.errors import FastloadError
from fastload.training.method import Group, Method
from fastload.training.optim.hidden_matrices import hidden_matrices
from fastload.training.optim.update_rule import RuleContext, Update
from fastload.training.parallel.flat_layout import ROW
from fastload.training.parallel.flat_params import FlatParams
from fastload.training.parallel.topology import Topology
from fastload.transfer import upload

_FIRST_LOSS_SCALE, _LOSS_SCALE_PATIENCE = 65_536.0, 2000


class Optimizer:
    def __init__(self, params: FlatParams, method: Method, ranks: Topology) -> None:
        """`ranks` take each step together, and must all call this."""
        scales_loss = method.execution.precision == "fp16"
        layout, topology, settings = params.layout, params.topology, method.settings.optim
        self._params, self._scales_loss, self._largest_norm = params, scales_loss, settings.clip_grad or torch.inf
        self.rule = settings.update_rule()
        self.state = {name: torch.zeros_like(params.master) for name in self.rule.state_names}
        # Every rank sees the same gradient norms, so the next three values stay equal on all ranks.
        self.updates = torch.zeros((), device=topology.device)  # It counts the steps that were not skipped.
        self.loss_scale = torch.full_like(self.updates, _FIRST_LOSS_SCALE if scales_loss else 1.0)
        self.good_streak = torch.zeros_like(self.updates)

        groups = {name: method.group(name, params.whole_shapes[name]) for name in layout.spans}
        self._groups = list(dict.fromkeys(groups.values()))
        known = Method.schedule(method, 0) | method.schedule(0)
        if unknown := next((group.rate for group in self._groups if group.rate not in known), None):
            raise FastloadError(f"A group has the rate {unknown!r}, but the method's schedule gives no such value.")
        row_counts = [(span.stop - span.start) // ROW for span in layout.spans.values()]
        self.rate_names = sorted({"lr", *(group.rate for group in self._groups)})
        self.parts = sorted({group.part for group in self._groups})

        def for_each_row(of_parameters: Iterable[int]) -> Tensor:
            numbers = np.repeat(np.fromiter(of_parameters, np.int32), row_counts)
            return upload(torch.from_numpy(numbers), topology.device)

        self._group_of_row = for_each_row(map(self._groups.index, groups.values()))
        self._part_of_row = for_each_row(self.parts.index(group.part) for group in groups.values())
        hidden = hidden_matrices(method.model, groups)
        is_hidden = for_each_row(name in hidden for name in groups).bool()[:, None]
        wire = method.settings.compute.wire
        self.rule.setup(RuleContext(params, hidden, is_hidden, ranks, method.execution.dtype, wire))

    @property
    def counters(self) -> dict[str, Tensor]:
        """What is saved beside `state`."""
        return {"updates": self.updates, "loss_scale": self.loss_scale, "good_streak": self.good_streak}

    def regions(self) -> list[tuple[object, str]]:
        """The functions to compile, as (owner, attribute)."""
        return [(self, "squared_norms"), *([] if self.rule.gathers else [(self, "descend")])]

    @torch.no_grad()
    def step(self, gradient: Tensor, squares: Tensor, values: Mapping[str, float]) -> Tensor:
        """Uses up `gradient`. Returns each part's norm, then 1 if the step was skipped since one was not finite.

        `squares` are the `squared_norms` of all shards together, and must be the same bits on every rank.
        """
        rates = np.array([_rates(group, values) for group in self._groups], np.float32)
        return self.descend(gradient, squares, upload(torch.from_numpy(rates), gradient.device))

    def squared_norms(self, gradient: Tensor) -> Tensor:
        of_rows = torch.linalg.vector_norm(gradient.view(-1, ROW), dim=1).square()
        # Every shard holds these rows, and the sum over shards must count them once.
        of_rows[self._params.first_whole // ROW :] /= self._params.topology.shards
        parts = torch.arange(len(self.parts), device=gradient.device)
        return torch.where(self._part_of_row == parts[:, None], of_rows, 0).sum(1)

    def descend(self, gradient: Tensor, squares: Tensor, rates: Tensor) -> Tensor:
        """`rates` holds each group's learning rate and weight decay."""
        norms = squares.sqrt() / self.loss_scale
        taken = norms.isfinite().all().float()
        divisors = self.loss_scale * ((norms + 1e-6) / self._largest_norm).clamp(min=1)
        weights, rows, *state = (flat.view(-1, ROW) for flat in (self._params.master, gradient, *self.state.values()))
        rows.div_(divisors.index_select(0, self._part_of_row)[:, None]).nan_to_num_(0, 0, 0).mul_(taken)
        lr, decay = (rates * taken).index_select(0, self._group_of_row).chunk(2, 1)
        self.rule.apply(Update(weights, rows, tuple(state), lr, decay, taken, self.updates.double() + 1, self._params))

        self.updates += taken
        if self._scales_loss:
            self.good_streak.add_(1).mul_(taken)
            grows = self.good_streak % _LOSS_SCALE_PATIENCE == 0
            self.loss_scale.mul_(torch.where(taken > 0, 1.0 + grows, 0.5)).clamp_(min=1)
        return torch.cat([norms, 1 - taken[None]])


def _rates(group: Group, values: Mapping[str, float]) -> tuple[float, float]:
    return values[group.rate] * group.lr_multiplier, values["weight_decay"] if group.decays else 0.0
