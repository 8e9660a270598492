"""A distributed save writes tensor by tensor, so a late error would ruin the old checkpoint."""

import functools
from types import ModuleType
from typing import Any

from torch_tpu._saving import require_intact


def adapt(planners: ModuleType) -> None:
    create_plan = planners.DefaultSavePlanner.create_local_plan

    # If one rank raises in this method, every rank raises, and no rank writes a file.
    @functools.wraps(create_plan)
    def create_plan_if_intact(self: Any) -> Any:
        plan = create_plan(self)
        require_intact([self.lookup_object(item.index) for item in self.plan.items])
        return plan

    planners.DefaultSavePlanner.create_local_plan = create_plan_if_intact
