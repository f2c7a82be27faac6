# cython: boundscheck=False, wraparound=False, cdivision=True
"""Groups a batch of rows and folds one column, for the built-in `stats`. Its twin is that job's mapper.

This module decides nothing. It reads plain numbers itself, asks Python about any other cell, and raises
`OverflowError` where it cannot be exact. The mapper then gets the whole batch.
"""

from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcmp, memcpy

ctypedef const unsigned char *Bytes

cdef enum:
    CELL_END = 0xFF
    MOST_KEYS = 8  # columns to group by
    MOST_DIGITS = 15  # a double holds so many exactly

cdef double[16] TENS = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15]
cdef double LARGEST_WHOLE = 2.0 ** 53
cdef int64_t LARGEST_SUM = 1LL << 62

cdef struct Cell:
    Bytes start
    Py_ssize_t size

cdef struct Number:
    double value
    bint is_whole

cdef struct Group:
    uint64_t hash
    Py_ssize_t row  # its first
    int64_t count
    int64_t whole  # the sum of the integers
    double parts[3]  # their exact sum is that of the floats
    bint has_floats
    Number least
    Number greatest


cdef inline uint64_t hash_of(Cell *cells, int count) noexcept:
    cdef uint64_t hash = 0, word
    cdef Py_ssize_t at, size
    cdef int number
    for number in range(count):
        size, at = cells[number].size, 0
        while at + 8 <= size:
            memcpy(&word, cells[number].start + at, 8)
            hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL
            hash ^= hash >> 32
            at += 8
        word = size
        while at < size:
            word = word << 8 | cells[number].start[at]
            at += 1
        hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL
        hash ^= hash >> 32
    return hash


cdef inline double add_exactly(double *total, double value) noexcept:
    """Add to `total`, and return what rounding lost (Knuth's two-sum)."""
    cdef double before = total[0]
    cdef double after = before + value
    cdef double taken = after - before
    total[0] = after
    return (before - (after - taken)) + (value - taken)


cdef class Groups:
    """The count, sum, minimum and maximum of each distinct key, in order of first appearance."""

    cdef Group *groups
    cdef Cell *keys  # `width` for each group. They point into the batch
    cdef int32_t *slots  # an open-addressing table of group numbers plus one
    cdef Py_ssize_t count, room
    cdef int width

    def __cinit__(self, int width):
        if not 0 < width <= MOST_KEYS:
            raise OverflowError("too many columns to group by")
        self.width = width
        self.grow()

    def __dealloc__(self):
        free(self.groups)
        free(self.keys)
        free(self.slots)

    cdef int grow(self) except -1:
        cdef Py_ssize_t room = 4 * self.room or 1024, number
        cdef uint64_t slot
        cdef void *larger = realloc(self.groups, room * sizeof(Group))
        if not larger:
            raise MemoryError
        self.groups = <Group *>larger
        larger = realloc(self.keys, room * self.width * sizeof(Cell))
        if not larger:
            raise MemoryError
        self.keys = <Cell *>larger
        larger = calloc(2 * room, sizeof(int32_t))
        if not larger:
            raise MemoryError
        free(self.slots)
        self.slots, self.room = <int32_t *>larger, room
        for number in range(self.count):
            slot = self.groups[number].hash & (2 * room - 1)
            while self.slots[slot]:
                slot = (slot + 1) & (2 * room - 1)
            self.slots[slot] = number + 1
        return 0

    cdef inline bint has_key(self, Py_ssize_t number, Cell *key) noexcept:
        cdef Cell *own = self.keys + number * self.width
        cdef int at
        for at in range(self.width):
            if own[at].size != key[at].size or (key[at].size and memcmp(own[at].start, key[at].start, key[at].size)):
                return False
        return True

    cdef inline int add(self, Cell *key, Py_ssize_t row, Number number) except -1:
        if self.count == self.room:
            self.grow()
        cdef uint64_t hash = hash_of(key, self.width), mask = 2 * self.room - 1, slot = hash & mask
        cdef Group *group
        cdef double lost
        while self.slots[slot]:
            group = &self.groups[self.slots[slot] - 1]
            if group.hash == hash and self.has_key(self.slots[slot] - 1, key):
                break
            slot = (slot + 1) & mask
        else:
            group = &self.groups[self.count]
            memcpy(self.keys + self.count * self.width, key, self.width * sizeof(Cell))
            self.count += 1
            self.slots[slot] = self.count
            group.hash, group.row, group.count, group.whole, group.has_floats = hash, row, 0, 0, False
            group.parts[0] = group.parts[1] = group.parts[2] = 0
            group.least = group.greatest = number
        group.count += 1
        if number.value < group.least.value:  # of equal values the first stays, as with `min` and `max`
            group.least = number
        elif number.value > group.greatest.value:
            group.greatest = number
        if number.is_whole:
            group.whole += <int64_t>number.value
            if not -LARGEST_SUM < group.whole < LARGEST_SUM:
                raise OverflowError("the sum is too large")
            return 0
        group.has_floats = True
        lost = add_exactly(&group.parts[1], add_exactly(&group.parts[0], number.value))
        if lost != 0 and add_exactly(&group.parts[2], lost) != 0:
            raise OverflowError("the numbers differ too much in size")
        return 0

    cdef list states(self):
        """Return each group's state in the form of `reducers.stats`."""
        cdef Group *it
        states = []
        for number in range(self.count):
            it = &self.groups[number]
            total = (it.whole, (it.parts[0], it.parts[1], it.parts[2]), []) if it.has_floats else it.whole
            states.append((it.count, total, boxed(it.least), boxed(it.greatest)))
        return states


cdef object boxed(Number number):
    if number.is_whole:
        return <int64_t>number.value
    return number.value


cdef Number unboxed(object value) except *:
    cdef Number number = Number(value, type(value) is int)
    if not fabs(number.value) < (LARGEST_WHOLE if number.is_whole else 1e290):
        raise OverflowError("a number is too large")
    return number


cdef inline bint read_plain(Cell cell, bint point, bint comma, bint three_places, Number *number) noexcept:
    """Read digits with a minus sign and a decimal mark at most. Return whether the cell is such."""
    cdef Bytes at = cell.start
    cdef Bytes stop = at + cell.size
    cdef bint negative = at < stop and at[0] == b"-"
    cdef Bytes first = at + negative
    cdef Bytes mark = NULL
    cdef int64_t digits = 0
    if not 0 < stop - first <= MOST_DIGITS:
        return False
    at = first
    while at < stop:
        if b"0" <= at[0] <= b"9":
            digits = 10 * digits + (at[0] - 48)
        elif not mark and first < at < stop - 1 and ((point and at[0] == b".") or (comma and at[0] == b",")):
            mark = at
        else:
            return False
        at += 1
    if not mark:
        number[0] = Number(-digits if negative else digits, True)
        return True
    if stop - mark == 4 and not three_places:
        return False
    number[0] = Number(digits / TENS[stop - mark - 1], False)  # both are exact, so this is rounded once
    if negative:
        number.value = -number.value
    return True


def fold_cells(bytes data, int width, list by, int of, bint point, bint comma, bint three_places, read):
    """Fold the rows of a `formats.Cells`. Return the keys, their states, and the count of missing cells.

    `by` and `of` are column numbers. `read` gets each cell that is not plain, and returns a number or None.
    """
    cdef Groups groups = Groups(len(by))
    cdef Bytes at = data
    cdef Bytes stop = at + len(data)
    cdef Cell[MOST_KEYS] key
    cdef int[MOST_KEYS] columns
    cdef Number number
    cdef Py_ssize_t missing = 0, group
    cdef int column, count = len(by)
    if not all([0 <= it < width for it in [*by, of]]):
        raise ValueError("no such column")
    if data and (stop - 1)[0] != CELL_END:
        raise ValueError("the last cell has no end")
    for column in range(count):
        columns[column] = by[column]
    cdef Cell *row = <Cell *>calloc(width, sizeof(Cell))
    if not row:
        raise MemoryError
    try:
        while at < stop:
            for column in range(width):
                if at == stop:
                    raise ValueError("the last row is short")
                row[column].start = at
                while at[0] != CELL_END:
                    at += 1
                row[column].size = at - row[column].start
                at += 1
            if not read_plain(row[of], point, comma, three_places, &number):
                value = read(row[of].start[: row[of].size].decode()) if row[of].size else None
                if value is None:
                    missing += 1
                    continue
                number = unboxed(value)
            for column in range(count):
                key[column] = row[columns[column]]
            groups.add(key, 0, number)
    finally:
        free(row)
    cells = [
        groups.keys[group].start[: groups.keys[group].size].decode() for group in range(groups.count * count)
    ]
    return [cells[column::count] for column in range(count)], groups.states(), missing


def fold_columns(list by, const unsigned char[::1] values, bint are_whole, present, Py_ssize_t first_bit):
    """Fold Arrow columns. Return the first row of each group, the states, and the count of missing values.

    Each of `by` is (bytes, 32-bit offsets) for strings, or (bytes, None) for values of one size. `values` are
    64-bit integers or floats, and the bitmap `present`, from `first_bit` on, says which are not null.
    """
    cdef Groups groups = Groups(len(by))
    cdef Py_ssize_t rows = values.shape[0] // 8, row, missing = 0, bit
    cdef const unsigned char[::1] view
    cdef const int32_t[::1] ends
    cdef Cell[MOST_KEYS] whole_column, key
    cdef const int32_t *offsets[MOST_KEYS]
    cdef Bytes bitmap = NULL
    cdef Number number
    cdef int64_t whole
    cdef int column, count = len(by)
    if not rows:
        return [], [], 0
    if present is not None:
        view = present
        if first_bit < 0 or view.shape[0] * 8 < first_bit + rows:
            raise ValueError("the bitmap is short")
        bitmap = &view[0]
    for column in range(count):
        view = by[column][0]
        whole_column[column] = Cell(&view[0], view.shape[0])
        offsets[column] = NULL
        if by[column][1] is None:
            key[column].size = view.shape[0] // rows
        else:
            ends = by[column][1]
            if ends.shape[0] <= rows:
                raise ValueError("the offsets are short")
            offsets[column] = &ends[0]
    for row in range(rows):
        bit = first_bit + row
        if are_whole:
            memcpy(&whole, &values[8 * row], 8)
            number = Number(whole, True)
        else:
            memcpy(&number.value, &values[8 * row], 8)
            number.is_whole = False
        if (bitmap and not bitmap[bit >> 3] >> (bit & 7) & 1) or number.value != number.value:
            missing += 1
            continue
        if not fabs(number.value) < (LARGEST_WHOLE if are_whole else 1e290):
            raise OverflowError("a number is too large")
        for column in range(count):
            if not offsets[column]:
                key[column].start = whole_column[column].start + row * key[column].size
            elif 0 <= offsets[column][row] <= offsets[column][row + 1] <= whole_column[column].size:
                key[column].start = whole_column[column].start + offsets[column][row]
                key[column].size = offsets[column][row + 1] - offsets[column][row]
            else:
                raise ValueError("an offset lies outside its column")
        groups.add(key, row, number)
    return [groups.groups[row].row for row in range(groups.count)], groups.states(), missing
