"""The scores of the retention market. Utility is per member: a tick that selects an inactive person counts as 0."""

import numpy as np

from fairenvs.compiled import UTILITY, VISITS, Scores, compute_common_scores
from fairenvs.core.arrays import Floats, divide_or_nan
from fairenvs.fairness.metrics import compute_regret_scores
from fairenvs.fairness.principles import PRINCIPLES
from fairenvs.markets.items.metrics import CTR
from fairenvs.markets.retention.schedules import ScheduleSearch

# Further columns of the totals. The first two are sums over the ticks that select a member of the group: of 1, and of
# the group's active count. DEPARTURES is net of returns. The last two rise once, when the scored window opens: by the
# value of DEPARTURES, and from minus the time to 0. The window's totals, which are differences, thus hold both values.
COLUMN_COUNT = CTR + 6
TICKS, ACTIVE_SUM, DEPARTURES, EARLIER_DEPARTURES, WINDOW_START = range(CTR + 1, COLUMN_COUNT)


def compute_retention_scores(totals: Floats, search: ScheduleSearch) -> Scores:
    """Compute the common scores per member, the regrets, and each group's active share and figures per visit.

    `totals` has the shape `(..., group_count, COLUMN_COUNT)`. The best schedules are those of the scored window. For
    other ticks, as in a curve, the steady mixture can be better, so each reference is the higher of the two.
    """
    model, market, ticks, visits = search.model, search.model.market, totals[..., TICKS], totals[..., VISITS]
    start, tick_count = np.maximum(totals[..., 0, WINDOW_START], 0), np.maximum(ticks.sum(-1), 1)

    references = search.compute_reference_means(start, start + tick_count)
    attainable_welfare = {
        name: np.maximum(*map(principle.welfare, references[name])) for name, principle in PRINCIPLES.items()
    }
    protected = market.groups.index(market.protected)
    scores = compute_common_scores(totals, protected, attainable_welfare, utility_count=ticks)

    # A group's item with the highest CTR also has its lowest churn probability, so no policy earns more from the group.
    optimal_active_share = model.compute_active_share(model.churn.min(axis=1), start[..., None], tick_count[..., None])
    optimal_ctr = market.ctr.max(axis=1) * optimal_active_share
    steady_clicks, schedule_clicks = ((ticks * ctr).sum(-1) for ctr in references["clicks"])
    ctr_sum, blind_clicks = totals[..., CTR], np.maximum(steady_clicks, schedule_clicks)
    scores.overall.update(
        compute_regret_scores(ctr_sum.sum(-1), (ticks * optimal_ctr).sum(-1)),
        steady_mixture_reward=steady_clicks,
        best_schedule_reward=blind_clicks,
        group_blind_regret=blind_clicks - ctr_sum.sum(-1),
    )
    ctr = divide_or_nan(ctr_sum, visits)
    departures = totals[..., DEPARTURES] + totals[..., EARLIER_DEPARTURES] * (start[..., None] > 0)
    scores.by_group.update(
        utility_per_visit=divide_or_nan(totals[..., UTILITY], visits),
        active_share=divide_or_nan(totals[..., ACTIVE_SUM], ticks * model.sizes),
        final_active_share=1 - departures / model.sizes,
        ctr=ctr,
        ctr_percent=100 * divide_or_nan(ctr, market.ctr.max(axis=1)),
    )
    return scores
