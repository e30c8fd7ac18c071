"""Decides which site a call of untraced code belongs to, among those of one kind and one weight.

A call's place is the chain of the user's functions that led to it. The first rule that applies wins, and a site that
provably belongs to another call is never chosen.

1. The site at the very same place.
2. A site of the same call, reached through another method, a wrapper or a checkpoint.
3. A loaded site whose function has been edited, or compiled by another version of Python.
4. Outside calibration, the only calibrated site of the same weight. It also stands in for a site without a range.

Several candidates are told apart by the text of the calling lines, or else taken in order. Order counts only if the
pass turns out to make exactly the calls that the sites were made for. If not, the pass ends in an error.
"""

import itertools
from collections.abc import Sequence

from fxquant.custom_quantizer.call_sites.site import Site
from fxquant.custom_quantizer.migration import format1
from fxquant.errors import CalibrationError, CheckpointError, FxquantError
from fxquant.graph.untraced import places
from fxquant.graph.untraced.places import Place
from fxquant.graph.untraced.products import Call


class Claims:
    """Records which of one module's sites the calls of one forward pass have been given."""

    def __init__(self, observing: bool) -> None:
        self.observing = observing
        self.taken: dict[Site, Place] = {}
        self._by_order: list[list[Site]] = []

    def find(self, sites: Sequence[Site], call: Call, weighted: bool) -> Site | None:
        """Return the site of ``call``, or None if it needs a new one. ``sites`` come in the order of their numbers."""
        place = call.place
        found = next((site for site in sites if self.taken.get(site) == place), None)
        found = found or next((site for site in sites if places.is_same(site.place, place)), None)
        found = found or self._related(sites, call)
        if weighted and not (found and found.calibrated):
            found = self._only_calibrated(sites, place) or found
        if found is not None:
            self.taken.setdefault(found, place)
        return found

    def _only_calibrated(self, sites: Sequence[Site], place: Place) -> Site | None:
        """Return the site that rule 4 gives, if any."""
        free = (site for site in sites if site.calibrated and site not in self.taken)
        possible = [site for site in free if not places.are_different_calls(site.place, place)]
        return possible[0] if not self.observing and len(possible) == 1 else None

    def _related(self, sites: Sequence[Site], call: Call) -> Site | None:
        """Return the site that rules 2 and 3 give, if any, or raise if it cannot be told which is meant."""
        place = call.place
        possible = [site for site in sites if not places.are_different_calls(site.place, place)]
        edited = [site for site in possible if _is_edited(site, call)]
        related = [site for site in possible if places.share_a_call(site.place, place)] or edited
        if len(related) > 1:
            scores = [_likeness(site.place, call) for site in related]
            related = [site for site, score in zip(related, scores, strict=True) if score == max(scores)]
        free = [site for site in related if site not in self.taken]
        if not free and edited and not self.observing:
            raise _mismatch(edited, "more")
        if not free or (len(related) > 1 and self.observing and not edited):
            return None
        if len(related) > 1 and call.invocation is None:
            raise _mismatch(related, "other")
        if len(related) > 1:
            self._by_order.append(related)
        return free[0]

    def check(self) -> None:
        """Raise if sites that were taken in order may have gone to the wrong calls."""
        for group in () if self.observing else self._by_order:
            if any(site not in self.taken for site in group):
                raise _mismatch(group, "fewer")
            for first, second in itertools.permutations(group, 2):
                was_before = places.comes_before(first.place, second.place)
                if was_before and places.comes_before(self.taken[second], self.taken[first]):
                    raise _mismatch(group, "other")

    def keep(self) -> None:
        """Move the loaded sites whose source has changed to their new places."""
        for site, place in self.taken.items():
            if site.loaded and place and (format1.is_old(site.place) or places.was_edited(site.place, place)):
                site.place = place


def _is_edited(site: Site, call: Call) -> bool:
    """Return whether a site was loaded for a function on the way to ``call`` that has changed since."""
    if not site.loaded:
        return False
    named = format1.is_old(site.place) and format1.name_match(site.place, call)
    return bool(named) or places.was_edited(site.place, call.place)


def _likeness(saved: Place, call: Call) -> int:
    """Return how many of the lines that lead to ``call`` read as they did at the ``saved`` place."""
    if format1.is_old(saved):
        return format1.name_match(saved, call)
    return len({step.text for step in saved if step.text} & {step.text for step in call.place})


def _mismatch(sites: Sequence[Site], how_many: str) -> FxquantError:
    names = ", ".join(repr(site.label) for site in sites)
    facts = f"The model has ranges for {names}, but made {how_many} calls of that kind, and cannot tell which is which."
    if any(site.loaded for site in sites):
        return CheckpointError(
            f"{facts} Its source, or the version of its library or of Python, may differ from when it was saved. "
            "Go back to those, or call fxquant.calibrate(model, batches)."
        )
    return CalibrationError(f"{facts} Calibrate it as it is called here, with fxquant.calibrate(..., forward=...).")
