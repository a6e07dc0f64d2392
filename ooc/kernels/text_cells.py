"""Convert the cells of a delimited genotype matrix to uint16 codes, without interpreting them.

A decimal fraction is coded by its value. Any other cell is a token, coded by its order of first appearance, so that the
caller interprets each distinct spelling once.
"""

import numpy as np

from ooc.kernels.jit import kernel

MAX_TOKEN_COUNT = 1024  # codes from here up are decimal fractions
CODE_COUNT = 1 << 16
TOKEN_SLOT_COUNT = 1 << 12
DECIMAL_MINIMUM = -2.0  # the value of the code MAX_TOKEN_COUNT
DECIMAL_STEPS_PER_UNIT = 5000
WHITESPACE_DELIMITER = ord(" ")  # any sequence of spaces and tabs
STATUS_OK, STATUS_TOO_FEW_CELLS, STATUS_TOO_MANY_CELLS, STATUS_TOO_MANY_TOKENS = range(4)
_TAB, _SPACE, _QUOTE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _LOWER_E, _UPPER_E = b'\t "+,-.0eE'
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel
def _encode_decimal(data: np.ndarray, start: int, stop: int) -> int:
    """Return the code of the decimal fraction data[start:stop], or -1 if it is none or is out of range."""
    while start < stop and (data[start] == _SPACE or data[start] == _QUOTE):
        start += 1
    while start < stop and (data[stop - 1] == _SPACE or data[stop - 1] == _QUOTE):
        stop -= 1
    sign = -1.0 if data[start] == _MINUS else 1.0
    if data[start] == _MINUS or data[start] == _PLUS:
        start += 1
    mantissa = 0.0
    divisor = 1.0
    digit_count = mark_count = 0
    while start < stop and data[start] != _LOWER_E and data[start] != _UPPER_E:
        digit = np.int64(data[start]) - _ZERO
        if 0 <= digit <= 9:
            mantissa = 10 * mantissa + digit
            divisor *= 10.0 if mark_count else 1.0
            digit_count += 1
        elif data[start] == _POINT or data[start] == _COMMA:
            mark_count += 1
        else:
            return -1
        start += 1
    if not digit_count or mark_count != 1:
        return -1
    if start < stop:
        if stop - start < 3 or (data[start + 1] != _MINUS and data[start + 1] != _PLUS):
            return -1
        exponent = 0.0
        for index in range(start + 2, stop):
            digit = np.int64(data[index]) - _ZERO
            if not 0 <= digit <= 9:
                return -1
            exponent = 10 * exponent + digit
        divisor *= 10.0 ** (exponent if data[start + 1] == _MINUS else -exponent)
    steps = (sign * mantissa / divisor - DECIMAL_MINIMUM) * DECIMAL_STEPS_PER_UNIT + 0.5
    return MAX_TOKEN_COUNT + int(steps) if 0 <= steps < CODE_COUNT - MAX_TOKEN_COUNT else -1


@kernel
def _skip_labels(data: np.ndarray, position: int, stop: int, delimiter: int, label_count: int) -> int:
    """Return the index of the delimiter that follows `label_count` cells from `position`, or `stop`."""
    is_whitespace = delimiter == WHITESPACE_DELIMITER
    for label_index in range(label_count):
        if is_whitespace:
            while position < stop and (data[position] == _SPACE or data[position] == _TAB):
                position += 1
        elif label_index and position < stop:
            position += 1
        may_be_quoted = position < stop and data[position] == _QUOTE
        is_quoted = False
        while position < stop:
            byte = data[position]
            if not is_quoted and (byte == delimiter or (is_whitespace and byte == _TAB)):
                break
            is_quoted ^= may_be_quoted and byte == _QUOTE
            position += 1
    return position


@kernel
def encode_cells(
    data: np.ndarray,
    line_bounds: np.ndarray,
    delimiter: int,
    label_count: int,
    cell_width: int,
    slots: np.ndarray,
    tokens: np.ndarray,
    token_count: int,
    code_counts: np.ndarray,
    codes: np.ndarray,
    label_stops: np.ndarray,
) -> tuple[int, int, int, int]:
    """Fill the uint16 `codes` (lines, cells) from the uint8 `data`, in which every line ends in a newline.

    line_bounds : int64 (lines, 2): the index of each line's first byte and of its newline.
    cell_width  : the bytes in each cell after the labels, or 0 if cells are delimited.
    slots       : uint64 (TOKEN_SLOT_COUNT, 2), a hash table of each token's key and its code plus 1. Initially zero.
    tokens      : int64 (MAX_TOKEN_COUNT, 4). Each new token gets its line, cell, and start and stop in `data`.
    code_counts : int64 (CODE_COUNT,), incremented for each cell.
    label_stops : int64 (lines,), set to the end of each line's first `label_count` cells.
    Returns     : a STATUS_* code, the new token count, and the line and cell indices of an error.
    """
    is_whitespace = delimiter == WHITESPACE_DELIMITER
    second_delimiter = _TAB if is_whitespace else delimiter
    for line in range(len(line_bounds)):
        stop = line_bounds[line, 1]
        position = _skip_labels(data, line_bounds[line, 0], stop, delimiter, label_count)
        label_stops[line] = position
        if label_count:
            position += 1
        row = codes[line]
        for cell in range(len(row)):
            if is_whitespace and not (cell_width and cell):
                while position < stop and (data[position] == _SPACE or data[position] == _TAB):
                    position += 1
            if position + max(cell_width, int(is_whitespace)) > stop:
                return STATUS_TOO_FEW_CELLS, token_count, line, cell
            start = position
            cell_stop = start + cell_width if cell_width else stop
            key = np.uint64(0)
            has_mark = is_quoted = False
            while position < cell_stop:
                byte = data[np.uint64(position)]
                if (byte in (delimiter, second_delimiter)) and not is_quoted:
                    break
                is_quoted ^= byte == _QUOTE
                has_mark |= (byte == _POINT) | (byte == _COMMA)
                key = (key + np.uint64(byte)) * _HASH_MULTIPLIER
                position += 1
            code = _encode_decimal(data, start, position) if has_mark else -1
            if code < 0:
                slot = np.int64(key >> np.uint64(52))
                while slots[slot, 1] and slots[slot, 0] != key:
                    slot = (slot + 1) % TOKEN_SLOT_COUNT
                if not slots[slot, 1]:
                    if token_count == MAX_TOKEN_COUNT:
                        return STATUS_TOO_MANY_TOKENS, token_count, line, cell
                    tokens[token_count, 0] = line
                    tokens[token_count, 1] = cell
                    tokens[token_count, 2] = start
                    tokens[token_count, 3] = position
                    token_count += 1
                    slots[slot, 0] = key
                    slots[slot, 1] = token_count
                code = int(np.int64(slots[slot, 1])) - 1
            row[cell] = code
            code_counts[code] += 1
            if not cell_width:
                position += 1
        for index in range(position, stop):
            if data[index] != delimiter and data[index] != _SPACE and data[index] != _TAB:
                return STATUS_TOO_MANY_CELLS, token_count, line, len(row)
    return STATUS_OK, token_count, 0, 0


@kernel
def count_codes_by_row(codes: np.ndarray, counts: np.ndarray) -> None:
    """Add to `counts` (rows, codes) the number of times that each row of `codes` has each code."""
    for row in range(len(codes)):
        for code in codes[row]:
            counts[row, code] += 1


@kernel
def look_up_rows(
    codes: np.ndarray, row_indices: np.ndarray, tables: np.ndarray, table_indices: np.ndarray, out: np.ndarray
) -> None:
    """Set out[i, j] to tables[table_indices[i], codes[row_indices[i], j]]."""
    for index in range(len(out)):
        row = codes[row_indices[index]]
        table = tables[table_indices[index]]
        for column in range(len(row)):
            out[index, column] = table[row[column]]
