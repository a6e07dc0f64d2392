"""Codes in phenotype columns: numeric missing-value codes, category codings and case/control labels."""

import math
import re
from collections.abc import Collection

import numpy as np

type ValueRange = tuple[float, float]  # minimum, maximum

_MIN_REFERENCE_COUNT = 10  # fewer ordinary values than this do not define a range
_MIN_REPEAT_COUNT = 3  # an outlier that occurs this often is suspect at a smaller distance
# 99, 999, 99.9, 999.99 and so on; 77 and 888 ("refused", "unknown") and 97 and 9998, as in survey codebooks.
_LARGE_CODE_MAGNITUDES = [
    float(code)
    for digit_count in range(2, 11)
    for code in (
        *(digit * digit_count for digit in "6789"),
        *(digit * digit_count for digit in "12345" if digit_count > 3),
        *("9" * (digit_count - 1) + last_digit for last_digit in "678"),
        *("9" * digit_count + decimals for decimals in (".9", ".99", ".999")),
    )
]
_LARGE_CODES = np.array([*_LARGE_CODE_MAGNITUDES, *(-code for code in _LARGE_CODE_MAGNITUDES)])
# UK Biobank's "do not know", "prefer not to answer" and "none of the above", and those of household surveys.
_NEGATIVE_CODES = np.array([-1, -2, -3, -7, -8, -10, -11, -13, -121, -313, -818])
_MIN_FILL_VALUE = 1e20  # netCDF, Stata and others fill gaps with the largest numbers of a type
_MAX_NEGATIVE_CODE_COUNT = 3  # distinct values
_MIN_POSITIVE_LEVEL_COUNT = 5
_MIN_ABRUPT_END_COUNT = 8  # a signed scale with this many values of -1 would also have a -2
_MIN_UNIT_RATIO = 5

_CONTROL_LABELS = ("control", "ctrl", "ctl", "healthy", "healthycontrol", "unaffected", "noncase")
_CASE_LABELS = ("case", "affected", "patient", "disease", "diseased")
_OPPOSITE_LABELS = (
    *(("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("-", "+")),
    *(("negative", "positive"), ("neg", "pos"), ("absent", "present"), ("normal", "abnormal")),
)
_UNKNOWN_LABELS = ("unknown", "unk", "none", "other", "excluded", "nd")


def compute_value_range(values: np.ndarray) -> ValueRange:
    """Return the range of the non-NaN `values`, rounded outward so that a model does not store one sample's value."""
    minimum = float(np.nanmin(values))
    maximum = float(np.nanmax(values))
    if minimum == maximum:
        return minimum, maximum
    step = 10.0 ** math.floor(math.log10((maximum - minimum) / 4))
    return math.floor(minimum / step) * step, math.ceil(maximum / step) * step


def find_missing_codes(values: np.ndarray, training_range: ValueRange | None = None) -> list[float]:
    """Return the distinct `values` that are conventional missing-value codes and lie apart from the other values.

    `training_range` is the column's range in a model's training data. With it, a single value can be judged.
    """
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_candidate = np.isin(distinct_values, _LARGE_CODES) | np.isin(distinct_values, _NEGATIVE_CODES)
    is_candidate |= (np.abs(distinct_values) >= _MIN_FILL_VALUE) | _find_isolated_negatives(distinct_values)
    if 9 in distinct_values:
        is_candidate |= np.isin(distinct_values, (7, 8, 9))
    reference = np.union1d(distinct_values[~is_candidate], training_range or ())
    if not len(reference) or (training_range is None and counts[~is_candidate].sum() < _MIN_REFERENCE_COUNT):
        return []

    candidate_counts = dict(zip(distinct_values[is_candidate].tolist(), counts[is_candidate].tolist(), strict=True))
    low_counts = {code: count for code, count in candidate_counts.items() if code < reference[0]}
    high_counts = {code: count for code, count in candidate_counts.items() if code > reference[-1]}
    codes = _find_distant_codes(high_counts, reference)
    if low_counts and reference[0] >= 0 and max(low_counts) < 0:
        if training_range is not None or _are_negative_codes(low_counts, reference, values):
            codes += low_counts
    else:
        codes += _find_distant_codes(low_counts, reference)
    if _is_zero_a_code(distinct_values[~is_candidate], counts[~is_candidate], training_range):
        codes.append(0.0)
    return sorted(codes)


def _find_isolated_negatives(distinct_values: np.ndarray) -> np.ndarray:
    """Return the mask of negative `distinct_values` if they are a few round numbers in a positive measurement."""
    negatives = distinct_values[distinct_values < 0]
    is_isolated = (
        len(negatives) <= _MAX_NEGATIVE_CODE_COUNT
        and 0 not in distinct_values
        and (distinct_values > 0).sum() >= _MIN_POSITIVE_LEVEL_COUNT
        and ((negatives == negatives.round()) | np.isin(negatives, (-9.9, -9.99, -9.999))).all()
    )
    return (distinct_values < 0) & is_isolated


def _find_distant_codes(code_counts: dict[float, int], reference: np.ndarray) -> list[float]:
    """Return the codes beyond the first large gap. All of `code_counts` lie on one side of the sorted `reference`."""
    minimum, maximum = reference[[0, -1]]
    codes = sorted(code_counts, key=lambda code: abs(code - minimum))
    for index, code in enumerate(codes):
        range_width = maximum - minimum
        gap = max(code - maximum, minimum - code)
        is_repeated = max(code_counts[outer_code] for outer_code in codes[index:]) >= _MIN_REPEAT_COUNT
        if abs(code) >= 66:
            # A constant reference has no scale: 0 and 99 are two doses, but 1 and -999 are a value and a code.
            is_distant = (
                gap > (0.5 if is_repeated else 2) * range_width and gap > 10 and (range_width > 0 or abs(code) > 900)
            )
        else:
            is_scale = 0 <= minimum <= 1 <= maximum <= 5 and code > 0 and (reference == reference.round()).all()
            is_distant = is_scale and range_width > 0 and gap >= 4 and (is_repeated or range_width == 1)
        if is_distant:
            return codes[index:]
        minimum = min(minimum, code)
        maximum = max(maximum, code)
    return []


def _are_negative_codes(code_counts: dict[float, int], reference: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the only negative values, `code_counts`, are codes and not the lower end of a signed scale."""
    lowest_code = min(code_counts)
    if lowest_code <= -66:
        return True
    if -2 in code_counts and -1 not in code_counts and max(code_counts.values()) < _MIN_REPEAT_COUNT:
        return bool(reference[0] - lowest_code > reference[-1] - reference[0])  # codebooks start at -1
    if (reference == reference.round()).all() and reference[0] == 0:
        contiguous_end = 0
        while contiguous_end - 1 in code_counts:
            contiguous_end -= 1
        if contiguous_end > lowest_code:
            detached_count = sum(count for code, count in code_counts.items() if code < contiguous_end)
            if detached_count > 1 and max(code_counts.values()) > 1:
                return True
        if lowest_code == -1 and code_counts[-1] >= _MIN_ABRUPT_END_COUNT and reference[-1] >= 4:
            return True
        # The frequencies of a signed scale decline toward its end. Beside a code they drop abruptly at 0.
        zero_count = (values == 0).sum()
        one_count = (values == 1).sum()
        return bool(2 * zero_count >= one_count and 10 * sum(code_counts.values()) <= min(zero_count, 2 * one_count))
    if sorted(-code for code in code_counts) == reference.tolist():  # contrasts such as -1, 1 or -3, -1, 1, 3
        return False
    is_distant = reference[0] - lowest_code > 0.5 * (reference[-1] - reference[0])
    return bool(is_distant or sum(code_counts.values()) >= _MIN_REPEAT_COUNT)


def _is_zero_a_code(distinct_values: np.ndarray, counts: np.ndarray, training_range: ValueRange | None) -> bool:
    """Return whether 0 is far below a continuous measurement, such as height, that most samples have."""
    if not len(distinct_values) or distinct_values[0] != 0:
        return False
    if training_range is None and (len(distinct_values) <= _MIN_REFERENCE_COUNT or 4 * counts[0] > counts.sum()):
        return False
    minimum, maximum = training_range or distinct_values[[1, -1]]
    return bool(minimum > 1.5 * (maximum - minimum) > 0)


def is_unit_changed(values: np.ndarray, training_range: ValueRange) -> bool:
    """Return whether all `values` are several times above or below a positive `training_range`, as months and years."""
    observed_values = values[~np.isnan(values)]
    minimum, maximum = training_range
    if minimum <= 0 or len(observed_values) < _MIN_REFERENCE_COUNT:
        return False
    return bool(
        observed_values.min() > _MIN_UNIT_RATIO * maximum or 0 < observed_values.max() < minimum / _MIN_UNIT_RATIO
    )


def is_coding_changed(labels: Collection[str], training_labels: Collection[str]) -> bool:
    """Return whether the distinct `labels` code the categories differently from `training_labels`.

    That is numbers against words, or two of the codings 0/1, 1/2 and -1/1. A new category is no change of coding.
    """
    if not len(labels) or not len(training_labels):
        return False
    codes = {int(label) for label in labels if re.fullmatch(r"-?[0-9]{1,18}", label)}
    training_codes = {int(label) for label in training_labels if re.fullmatch(r"-?[0-9]{1,18}", label)}
    is_numeric = len(codes) == len(labels)
    was_numeric = len(training_codes) == len(training_labels)
    if not (is_numeric and was_numeric):
        return (is_numeric and not training_codes) or (was_numeric and not codes)
    if codes == {-1, 1} and len(training_codes) == 2:
        return codes != training_codes
    if min(training_codes) == 1:
        return 0 in codes and max(training_codes) not in codes
    return min(training_codes) == 0 and 0 not in codes and max(training_codes) + 1 in codes


def map_case_labels(labels: Collection[str]) -> dict[str, int] | None:
    """Map each of the distinct `labels` to 0 (control) or 1 (case). Return None if they do not say which is which."""
    keys = {label: re.sub(r"(?<=\w)[\W_]+", "", label.casefold()) for label in labels}
    for opposites in _OPPOSITE_LABELS:
        if set(keys.values()) <= set(opposites):
            return {label: opposites.index(key) for label, key in keys.items()}
    control_keys = {key for key in keys.values() if key.removesuffix("s") in _CONTROL_LABELS}
    other_keys = set(keys.values()) - control_keys
    if len(other_keys) == 2 and not control_keys:  # "smoker" and "non-smoker"
        shorter, longer = sorted(other_keys, key=len)
        if longer.removesuffix(shorter) not in ("no", "non", "not"):
            return None
        control_keys = {longer}
    elif not all(key.removesuffix("s") in _CASE_LABELS for key in other_keys):
        # Beside "control", a single other label is the name of the disease.
        name = next(iter(other_keys))
        if not control_keys or len(other_keys) > 1 or name in _UNKNOWN_LABELS or not name[:1].isalpha():
            return None
    return {label: int(key not in control_keys) for label, key in keys.items()}
