"""The warnings that stop a request, unless the user accepts them by their codes."""

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.receipt import Receipt

# No check sees these: they are about other weights, other people, the store, which rows are meant, or parameters that
# no margin shows.
CODES = (
    "older-weights",
    "skipped-samples",
    "data-incomplete",
    "data-unchecked",
    "old-models-untouched",
    "low-coverage",
    "rows-not-reset",
    "other-state",
    "broken-check",
)


def harms(receipt: Receipt, content: Manifest, check_data: bool) -> list[Notice]:
    """Return the receipt's notices that stop the request. No check's result waives one."""
    forgetting, codes = receipt.change.checks.get("forgetting"), set(CODES)
    if not check_data or content.dataset.unchecked:
        codes.remove("data-unchecked")
    if forgetting and forgetting.passed is False and content.attribution != "step" and not receipt.accepted:
        codes.add("plain-diffs")
    return [notice for notice in receipt.notices if notice.code in codes]


def refusal(found: list[Notice]) -> RequestError:
    codes = list(dict.fromkeys("forgetting" if each.code == "plain-diffs" else each.code for each in found))
    lines = [notice.text for notice in found]
    return RequestError(
        "\n".join([*lines, f"Nothing was changed. To commit all the same, name {listed(codes, 9)} in `accept`."])
    )
