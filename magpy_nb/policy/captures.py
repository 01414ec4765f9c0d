"""Whether a miss leads to a capture."""

from __future__ import annotations

from typing import Protocol

from magpy_nb.policy.account import RegionAccount
from magpy_nb.policy.nesting import Nesting
from magpy_nb.policy.quota import Quota


class Place(Protocol):
    quota: Quota
    account: RegionAccount
    is_loop: bool
    starts_region: bool


def is_worth_capturing(place: Place, nesting: Nesting, now: float) -> bool:
    """For a place whose quota allows another capture."""
    quota, is_loop = place.quota, place.is_loop
    if quota.gives_way(now) or nesting.defers(quota, is_loop, now):
        return False
    if quota.is_too_light(is_call=place.starts_region and not is_loop):
        return False
    has_surplus = place.account.has_surplus(now) and not quota.is_in_library
    if nesting.gives_way(quota, is_loop) and not has_surplus:
        return False
    if place.account.affords_capture(quota.may_overdraw(now), now):
        return True
    return place.starts_region and quota.may_borrow(is_loop, now)
