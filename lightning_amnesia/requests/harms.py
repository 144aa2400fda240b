"""The warnings that stop a request, unless the user accepts them by their codes."""

from lightning_amnesia.errors import NO_LEAD, Notice, RequestError
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.receipt import Receipt

# No check sees these: they are about other weights, other people, the store, or which rows are meant.
_UNSEEN = "older-weights", "skipped-samples", "data-incomplete", "data-unchecked", "old-models-untouched"
# These mean that more of the samples may be left, which the check `forgetting` measures if it can.
_MEASURED = "low-coverage", "rows-not-reset", "self-updated"
CODES = (*_UNSEEN, *_MEASURED)


def harms(receipt: Receipt, content: Manifest, check_data: bool) -> list[Notice]:
    forgetting, codes = receipt.change.checks.get("forgetting"), set(CODES)
    if forgetting and (forgetting.passed or forgetting.reason == NO_LEAD or "forgetting" in receipt.accepted):
        codes -= set(_MEASURED)
    if not check_data or content.dataset.unchecked:
        codes.remove("data-unchecked")
    if forgetting and forgetting.passed is False and content.attribution != "step" and not receipt.accepted:
        codes.add("plain-diffs")
    return [notice for notice in receipt.notices if notice.code in codes]


def refusal(found: list[Notice]) -> RequestError:
    codes = list(dict.fromkeys("forgetting" if each.code == "plain-diffs" else each.code for each in found))
    lines = [notice.text for notice in found]
    if set(codes) & set(_MEASURED):
        lines.append("The check 'forgetting' could not show that this does no harm. It needs `validation`.")
    return RequestError(
        "\n".join([*lines, f"Nothing was changed. To commit all the same, name {listed(codes, 9)} in `accept`."])
    )
