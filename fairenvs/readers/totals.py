"""Detection of total and subtotal rows in a table of counts.

Rows with equal keys form a cell. A key is a *marker* if it is blank, is a word such as "Total", or belongs to a cell
that equals the sum of others. A cell without markers is a *detail* cell. Each cell with markers is compared with the
sum of the detail cells that share its remaining keys, which covers grand totals, subtotals and full cross-tabulations.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats, Ints
from fairenvs.readers.categorical import Labels, combine_codes

TOTAL_WORDS = frozenset(
    re.findall(
        "[^,]+",
        "total,totals,grand total,subtotal,sub total,overall total,sum,gesamt,summe,insgesamt,gesamtsumme,"
        "gesamtergebnis,zwischensumme,total général,sous total,somme,total general,total geral,suma,soma,"
        "totale,totale complessivo,totaal,eindtotaal,totalt,summa,i alt,yhteensä,razem,ogółem,celkem,"
        "spolu,összesen,toplam,genel toplam,σύνολο,итого,всего,общий итог,разом,усього,合计,总计,小计,合計,總計,総計,"
        "小計,합계,총계,소계,المجموع,الإجمالي,कुल,รวม,tổng,tổng cộng,jumlah,",
    )
)
# These also name real groups, such as the "All" of a targeting option.
_AMBIGUOUS_WORDS = frozenset(
    re.findall(
        "[^,]+",
        "all,overall,both,everyone,combined,alle,tous,toutes,tout,ensemble,todos,todas,tutti,alla,kaikki,"
        "wszyscy,tümü,все,全部,全体,すべて,전체,-,--,–,—,*,",
    )
)
_AMBIGUOUS_PREFIXES = ("all ", "total ")

_MIN_MATCHING_DIGITS = 6  # significant digits that rule out a coincidence, whatever the label
_MAX_SCREENED_NAMES = 100


class Marker(Enum):
    """Why a key may mark a total, in ascending order of certainty."""

    NONE = auto()
    SUM = auto()
    AMBIGUOUS_WORD = auto()
    BLANK = auto()
    TOTAL_WORD = auto()


class Cells(NamedTuple):
    """A table of counts, summed by its keys."""

    keys: list[Labels]  # an invalid key has the name ""
    label_indices: Collection[int]  # the keys that are text, as opposed to flags and numbers
    counts: Floats  # shape (cell_count, count_column_count)
    row_counts: Floats


class Candidate(NamedTuple):
    """The cells that share the same markers, and are totals or may be."""

    markers: dict[int, str]  # the name, by index of the key
    cell_indices: Ints
    is_total: bool  # otherwise it is unclear


def classify_name(name: str) -> Marker:
    """Return the kind of marker that `name` is by its wording. "Total: Account" counts as "Total"."""
    if not name:
        return Marker.BLANK
    words = re.sub(r"(?<=\w)[\s_-]+", " ", name.casefold().partition(":")[0]).strip(" .()[]")
    if words in TOTAL_WORDS:
        return Marker.TOTAL_WORD
    return Marker.AMBIGUOUS_WORD if words in _AMBIGUOUS_WORDS or words.startswith(_AMBIGUOUS_PREFIXES) else Marker.NONE


def may_contain_totals(labels: Sequence[Labels], flags: Sequence[Any], counts: Floats, largest_rows: Floats) -> bool:
    """Screen valid rows for totals in linear time, so that most tables need no further scan.

    Args:
        labels: The text keys.
        flags: The other categorical keys.
        counts: A count for each row, which may be a sum of several rows of the file.
        largest_rows: The largest single count in each of those sums.

    Returns:
        False if `find_candidates` need not run.
    """
    for column in labels:
        heaviest = np.argsort(-column.sum_by_name(counts))[:_MAX_SCREENED_NAMES]
        if any(classify_name(column.names[code]) is not Marker.NONE for code in heaviest):
            return True
    keys, top = [*(column.codes for column in labels), *flags], int(largest_rows.argmax())
    cell_sum = counts[np.logical_and.reduce([np.ones(len(counts), bool), *(key == key[top] for key in keys)])].sum()
    return is_repeated_by_totals(cell_sum, largest_rows[top]) or bool(_find_sum_keys(keys, len(labels), counts, top))


def is_repeated_by_totals(cell_sum: float, largest_row: float) -> bool:
    """Return whether a cell's largest row may total its other rows, by a column that is not among the keys."""
    return largest_row > 0 and any(_is_close(cell_sum, multiple * largest_row, 2) for multiple in (2, 3, 4))


def find_candidates(cells: Cells, real_names: Sequence[Collection[str]]) -> Iterator[Candidate]:
    """Yield the sets of cells that are totals or may be.

    Args:
        cells: The table. The text keys come first.
        real_names: For each key, the lowercase names that the user selected explicitly, which are never markers.
    """
    markers = _find_markers(cells, real_names)
    is_marked = markers > Marker.NONE.value
    is_detail = ~is_marked.any(axis=1)
    if is_detail.all() or not is_detail.any():
        return
    # A key that no detail cell has, such as an unknown word for "total" or a mean score, restricts nothing.
    is_absent = np.column_stack([(key.sum_by_name(is_detail.astype(np.float64)) == 0)[key.codes] for key in cells.keys])
    sums, addend_counts, largest_addends = _sum_details(cells, is_detail, is_marked | is_absent)
    marker_codes = [np.where(is_marked[:, index], key.codes + np.int64(1), 0) for index, key in enumerate(cells.keys)]
    families = combine_codes(marker_codes, len(is_detail))
    for family in np.unique(families[~is_detail]):
        indices = np.flatnonzero(families == family)
        counts, expected = cells.counts[indices], sums[indices]
        is_lone_blank_or_word = len(indices) == 1 and markers[indices[0]].max() >= Marker.BLANK.value
        if np.allclose(counts, repeated := expected * cells.row_counts[indices, None], rtol=1e-9, atol=0):
            expected = repeated  # the same total stands above and below the table
        elif is_lone_blank_or_word and np.allclose(counts, grand_total := cells.counts[is_detail].sum(axis=0), 1e-9, 0):
            expected = grand_total[None]  # its other keys are sums too, such as a sum of 0/1 flags
            addend_counts[indices] = is_detail.sum()
        marker = Marker(int(markers[indices[0]].max()))
        is_total = _decide_total(marker, counts, expected, addend_counts[indices], largest_addends[indices])
        if is_total is not False:
            first = indices[0]
            names = {i: key.names[key.codes[first]] for i, key in enumerate(cells.keys) if is_marked[first, i]}
            yield Candidate(names, indices, bool(is_total))


def _find_markers(cells: Cells, real_names: Sequence[Collection[str]]) -> Ints:
    """Return the `Marker` value of each cell's keys, with shape (cell_count, key_count)."""
    markers = np.empty((len(cells.counts), len(cells.keys)), np.int64)
    for index, key in enumerate(cells.keys):
        kinds = [Marker.NONE if name.lower() in real_names[index] else classify_name(name) for name in key.names]
        markers[:, index] = np.array([kind.value for kind in kinds])[key.codes]
    codes = [key.codes for key in cells.keys]
    for _ in cells.label_indices:  # each round finds one level of subtotals
        counts = np.where((markers == Marker.NONE.value).all(axis=1), cells.counts[:, 0], 0)
        top = int(counts.argmax())
        for index in _find_sum_keys(codes, len(cells.label_indices), counts, top):
            if cells.keys[index].names[codes[index][top]].lower() not in real_names[index]:
                markers[codes[index] == codes[index][top], index] = Marker.SUM.value
    return markers


def _find_sum_keys(keys: Sequence[Any], label_count: int, counts: Floats, top: int) -> list[int]:
    """Return the indices of the text keys along which the cell of row `top` equals the sum of other cells."""
    matches = [key == key[top] for key in keys]
    mismatch_counts = len(keys) - np.sum(matches, axis=0, dtype=np.int16)
    cell_sum = counts.sum(where=mismatch_counts == 0)

    def is_sum_of(mask: NDArray[np.bool_]) -> bool:
        addend_count = int(np.count_nonzero(counts[mask]))
        return addend_count >= 2 and bool(_is_close(cell_sum, counts.sum(where=mask), addend_count))

    indices = [index for index in range(label_count) if is_sum_of((mismatch_counts == 1) & ~matches[index])]
    if indices or not is_sum_of(mismatch_counts > 0):
        return indices
    return [index for index in range(label_count) if counts.sum(where=matches[index] & (mismatch_counts > 0)) == 0]


def _sum_details(
    cells: Cells, is_detail: NDArray[np.bool_], is_free: NDArray[np.bool_]
) -> tuple[Floats, Floats, Floats]:
    """Return the sums, the number and the maximum of the detail cells that share each marked cell's other keys."""
    cell_count = len(is_detail)
    sums, addend_counts, largest = np.zeros_like(cells.counts), np.zeros(cell_count), np.zeros(cell_count)
    details = cells.counts * is_detail[:, None]
    for pattern in np.unique(is_free[~is_detail], axis=0):
        strata = combine_codes(
            (key.codes for key, free in zip(cells.keys, pattern, strict=True) if not free), cell_count
        )
        selected = ~is_detail & (is_free == pattern).all(axis=1)
        maxima = np.zeros(cell_count)
        np.maximum.at(maxima, strata, details[:, 0])
        sums[selected] = np.column_stack([np.bincount(strata, column) for column in details.T])[strata[selected]]
        addend_counts[selected] = np.bincount(strata, details[:, 0] > 0)[strata[selected]]
        largest[selected] = maxima[strata[selected]]
    return sums, addend_counts, largest


def _decide_total(
    marker: Marker, counts: Floats, expected: Floats, addend_counts: Floats, largest_addends: Floats
) -> bool | None:
    """Return True for totals, False for data, and None where that is unclear."""
    matches = _is_close(counts, expected, addend_counts[:, None]).all(axis=1)
    is_sum = addend_counts >= 2
    # A sum of equal addends is weak evidence: balanced designs produce it.
    is_evidence = is_sum & matches & (largest_addends * addend_counts != expected[:, 0])
    digit_count = sum(len(f"{count:.9g}".replace(".", "").strip("0")) for count in counts[is_evidence][:100].flat)
    is_conclusive = digit_count >= _MIN_MATCHING_DIGITS
    mostly_matches = 2 * (matches & is_sum).sum() >= max(is_sum.sum(), 1)
    match marker:
        case Marker.TOTAL_WORD:
            return True if matches.all() else None if counts[:, 0].sum() > expected[:, 0].sum() / 2 else False
        case Marker.BLANK:  # if it is no total, it is reported as an invalid row
            return bool(matches.all() and is_sum.any() and counts[:, 0].sum() >= 10)
        case Marker.AMBIGUOUS_WORD:
            if matches.all() and (digit_count >= 4 or np.count_nonzero(counts[is_sum] >= 10) >= 2):
                return True
            return None if mostly_matches or np.allclose(counts[:, 0], expected[:, 0], rtol=0.1) else False
    if matches.all() and is_sum.any():
        return True if is_conclusive else None
    return None if mostly_matches and is_conclusive else False


def _is_close(total: Any, addend_sum: Any, addend_count: Any) -> Any:
    """Allow for each addend having been rounded to an integer, up to 0.1% of the sum."""
    return abs(total - addend_sum) <= np.minimum(addend_count / 2, 1e-3 * addend_sum) + 1e-9 * addend_sum
