# cython: boundscheck=False, wraparound=False, cdivision=True
"""Counts lines, cuts CSV rows into cells, and makes the dicts of CSV and Arrow rows.

The Python twins are in `framing`, `rows` and `parquet`. This module decides nothing. `Scanner.scan` stops at
the first row that is in any way unusual, and `rows.CsvReader` reads that one.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Copy, PyDict_SetItem
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcmp, memcpy, memset

cdef extern from "Python.h":
    object PyUnicode_New(Py_ssize_t size, Py_UCS4 largest)
    void *PyUnicode_DATA(object text)

ctypedef const unsigned char *Bytes

cdef enum:
    LF = 10
    CR = 13
    CELL_END = 0xFF  # UTF-8 never holds this byte
    SLOTS = 4096

cdef uint64_t ONES = 0x0101010101010101
cdef uint64_t LOW_BITS = 0x7F7F7F7F7F7F7F7F
cdef uint64_t HIGH_BITS = 0x8080808080808080


cdef inline uint64_t equal_bytes(uint64_t word, unsigned char byte) noexcept nogil:
    """Return a word that has 1 in each byte where `word` has this byte, and 0 in the others."""
    word ^= ONES * byte
    return ~(((word & LOW_BITS) + LOW_BITS) | word | LOW_BITS) >> 7


cdef Py_ssize_t count_byte(Bytes at, Bytes end, unsigned char byte) noexcept nogil:
    cdef Py_ssize_t count = 0
    cdef uint64_t word, sums
    cdef int step
    while end - at >= 128:
        sums = 0
        for step in range(16):
            memcpy(&word, at + 8 * step, 8)
            sums += equal_bytes(word, byte)
        count += (sums * ONES) >> 56
        at += 128
    while at < end:
        count += at[0] == byte
        at += 1
    return count


def count_lines(const unsigned char[::1] data not None):
    """Return the number of line feeds."""
    return count_byte(&data[0], &data[0] + data.shape[0], LF) if data.shape[0] else 0


def has_odd_line(bytes data not None, bytes quote not None):
    """Return whether any line holds an odd number of quotes."""
    cdef Bytes at = <Bytes>PyBytes_AS_STRING(data), end = at + len(data)
    cdef unsigned char mark = PyBytes_AS_STRING(quote)[0], odd = 0, found = 0
    while at < end:
        odd ^= at[0] == mark
        found |= odd & (at[0] == LF)
        at += 1
    return bool(found | odd)


cdef bint is_ascii(Bytes at, Bytes end) noexcept nogil:
    cdef uint64_t word, seen = 0
    while end - at >= 8:
        memcpy(&word, at, 8)
        seen |= word
        at += 8
    while at < end:
        seen |= at[0]
        at += 1
    return not seen & HIGH_BITS


cdef class Scanner:
    """Copies the usual rows of one table into the form of `batches.Cells`."""

    cdef int delimiter, quote  # the quote is -1 if the table has none
    cdef bytes comment, named, tell
    cdef Py_ssize_t width, tell_at
    cdef bint spans_lines
    cdef unsigned char ends_cell[256]

    def __init__(
        self, bytes delimiter not None, bytes quote not None, bytes comment not None, bytes named not None,
        Py_ssize_t tell_at, bytes tell not None, bint spans_lines,
    ):
        """`named` has a byte for each column. A row may be the header if its cell `tell_at` is `tell`."""
        self.delimiter = <unsigned char>PyBytes_AS_STRING(delimiter)[0]
        self.quote = <unsigned char>PyBytes_AS_STRING(quote)[0] if quote else -1
        self.comment, self.named, self.width = comment, named, len(named)
        self.tell_at, self.tell, self.spans_lines = tell_at, tell, spans_lines
        memset(self.ends_cell, 0, 256)
        self.ends_cell[self.delimiter] = self.ends_cell[LF] = self.ends_cell[CR] = 1

    def scan(self, bytes piece not None, Py_ssize_t line):
        """Return the cells of the usual rows that a piece starts with, their count, and where they end.

        The fourth value is the line of each row if any row spans lines, and else None.
        """
        cdef Bytes start = <Bytes>PyBytes_AS_STRING(piece), end = start + len(piece), at = start, after
        if not self.width or start == end or (end - 1)[0] != LF:  # that line feed ends every loop over a cell
            return b"", 0, 0, None
        cells = PyBytes_FromStringAndSize(NULL, len(piece))  # no row is longer as cells than as text
        cdef unsigned char *first = <unsigned char *>PyBytes_AS_STRING(cells)
        cdef unsigned char *to = first
        cdef Py_ssize_t count = 0, more_lines
        cdef list lines = None
        while at < end:
            more_lines = 0
            after = self.row(at, end, &to, &more_lines)
            if after == NULL:
                break
            if more_lines and lines is None:
                lines = list(range(line - count, line))
            if lines is not None:
                lines.append(line)
            at, count, line = after, count + 1, line + 1 + more_lines
        if not is_ascii(start, at):
            try:
                PyUnicode_DecodeUTF8(<const char *>start, at - start, NULL)
            except UnicodeDecodeError:
                return b"", 0, 0, None
        return cells if to - first == len(piece) else cells[: to - first], count, at - start, lines

    cdef Bytes row(self, Bytes at, Bytes end, unsigned char **output, Py_ssize_t *more_lines) noexcept:
        """Copy one row and return where the next starts. Return NULL, and copy nothing, if it is unusual."""
        cdef unsigned char *to = output[0]
        cdef unsigned char *cell
        cdef Bytes start = at, ends_cell = self.ends_cell, named = <Bytes>PyBytes_AS_STRING(self.named)
        cdef Py_ssize_t column, quotes = 0, prefix = len(self.comment)
        if prefix and end - at >= prefix and memcmp(at, PyBytes_AS_STRING(self.comment), prefix) == 0:
            return NULL
        if at[0] == 0xEF and at[1] == 0xBB:  # a byte order mark, which may precede a repeated header
            return NULL
        for column in range(self.width):
            cell = to
            if at[0] == self.quote:
                at += 1
                quotes += 2
                while True:
                    if at[0] == self.quote:
                        at += 1
                        if at[0] != self.quote:
                            break
                        quotes += 2
                    elif at[0] == LF:
                        if at + 1 == end or not self.spans_lines:
                            return NULL
                        more_lines[0] += 1
                    to[0] = at[0]
                    to += 1
                    at += 1
            else:
                while not ends_cell[at[0]]:
                    to[0] = at[0]
                    to += 1
                    at += 1
            if to > cell and (not named[column] or (column == self.tell_at and self.is_tell(cell, to))):
                return NULL
            if column + 1 == self.width:
                at += at[0] == CR
                if at[0] != LF:
                    return NULL
            elif at[0] != self.delimiter:
                return NULL
            at += 1
            to[0] = CELL_END
            to += 1
        if to - output[0] == self.width or (self.width == 1 and may_be_space(output[0][0])):
            return NULL
        # A quote inside a bare cell changes which lines `framing.Quoting` joins.
        if more_lines[0] and count_byte(start, at, self.quote) != quotes:
            return NULL
        output[0] = to
        return at

    cdef inline bint is_tell(self, Bytes start, Bytes end) noexcept:
        while start < end and (start[0] == 32 or start[0] == 9):
            start += 1
        while start < end and ((end - 1)[0] == 32 or (end - 1)[0] == 9):
            end -= 1
        return end - start == len(self.tell) and memcmp(start, PyBytes_AS_STRING(self.tell), end - start) == 0


cdef inline bint may_be_space(unsigned char first) noexcept:
    """Return whether a character of UTF-8 that starts with this byte may be white space."""
    return first <= 32 or first == 0xC2 or 0xE1 <= first <= 0xE3


cdef class Records:
    """The dicts of scanned rows, as a sequence that makes each only when it is asked for."""

    cdef bytes data
    cdef Py_ssize_t count
    cdef tuple names
    cdef dict template
    cdef object make_raw

    def __init__(self, bytes data not None, Py_ssize_t count, tuple names not None, dict template not None, make_raw):
        """`template` has the keys of a record in their order, and `make_raw` is `batches.Cells`."""
        self.data, self.count, self.names, self.template, self.make_raw = data, count, names, template, make_raw

    @property
    def raw(self):
        return self.make_raw(self.data, self.names)

    def __len__(self):
        return self.count

    def __iter__(self):
        return RecordIterator(self)

    def __getitem__(self, index):
        chosen = range(self.count)[index]
        if isinstance(chosen, int):
            return next(iter(self[chosen : chosen + 1]))
        if chosen.step != 1:
            return list(self)[index]
        cdef Py_ssize_t start = self.after(0, chosen.start), stop = self.after(start, len(chosen))
        return Records(self.data[start:stop], len(chosen), self.names, self.template, self.make_raw)

    cdef Py_ssize_t after(self, Py_ssize_t start, Py_ssize_t rows):
        """Return where the row starts that lies so many rows after the byte `start`."""
        cdef Bytes first = <Bytes>PyBytes_AS_STRING(self.data), at = first + start, end = first + len(self.data)
        cdef Py_ssize_t cells = rows * len(self.names)
        while cells and at < end:
            cells -= at[0] == CELL_END
            at += 1
        return at - first


cdef const char *KEEP = b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
cdef uint64_t MIX_LOW = 0x9E3779B97F4A7C15, MIX_HIGH = 0xC2B2AE3D27D4EB4F


cdef struct Slot:
    uint64_t low, high  # the bytes of a short cell
    Py_ssize_t length
    PyObject *text


@cython.final
cdef class Strings:
    """Makes the strings of cells. Short cells that recur share one string, which then has its hash ready."""

    cdef Slot *slots

    def __cinit__(self, Py_ssize_t rows):
        if rows >= SLOTS:
            self.slots = <Slot *>calloc(SLOTS, sizeof(Slot))

    def __dealloc__(self):
        cdef int slot
        if self.slots != NULL:
            for slot in range(SLOTS):
                Py_XDECREF(self.slots[slot].text)
            free(self.slots)

    cdef inline object text(self, Bytes start, Py_ssize_t length, Bytes end):
        """Return the string of some UTF-8, in a buffer that may be read up to `end`."""
        if self.slots == NULL or length > 16 or end - start < 16:
            return decode(start, length)
        cdef uint64_t words[2]
        cdef uint64_t masks[2]
        memcpy(words, start, 16)
        memcpy(masks, KEEP + 16 - length, 16)
        cdef uint64_t low = words[0] & masks[0], high = words[1] & masks[1]
        cdef Slot *slot = self.slots + (((low ^ (high * MIX_HIGH)) * MIX_LOW) >> 52)
        if slot.text != NULL and slot.low == low and slot.high == high and slot.length == length:
            return <object>slot.text
        text = decode(start, length)
        Py_INCREF(text)
        Py_XDECREF(slot.text)
        slot.low, slot.high, slot.length, slot.text = low, high, length, <PyObject *>text
        return text


cdef inline object decode(Bytes start, Py_ssize_t length):
    if length < 2 or not is_ascii(start, start + length):
        return PyUnicode_DecodeUTF8(<const char *>start, length, NULL)
    text = PyUnicode_New(length, 127)
    memcpy(PyUnicode_DATA(text), start, length)
    return text


cdef class RecordIterator:
    """Makes the dict of each scanned row."""

    cdef Records records
    cdef Strings strings
    cdef Bytes at, end

    def __cinit__(self, Records records not None):
        self.records, self.strings = records, Strings(records.count)
        self.at = <Bytes>PyBytes_AS_STRING(records.data)
        self.end = self.at + len(records.data)

    def __iter__(self):
        return self

    def __next__(self):
        if self.at >= self.end:
            raise StopIteration
        cdef tuple names = self.records.names
        cdef Py_ssize_t column
        cdef Bytes stop
        cdef PyObject *name
        record = PyDict_Copy(self.records.template)
        for column in range(len(names)):
            stop = <Bytes>memchr(self.at, CELL_END, self.end - self.at)
            if stop == NULL:
                raise ValueError("a row lacks a cell")
            name = PyTuple_GET_ITEM(names, column)
            if name != <PyObject *>None:
                PyDict_SetItem(record, <object>name, self.strings.text(self.at, stop - self.at, self.end))
            self.at = stop + 1
        return record


cdef enum Kind:
    OBJECTS, INT32, INT64, DOUBLE, STRING, LARGE_STRING

ARROW_KINDS = {"int32": INT32, "int64": INT64, "double": DOUBLE, "string": STRING, "large_string": LARGE_STRING}


@cython.final
cdef class Column:
    """One validated Arrow array. The commonest types are read from its buffers, and the rest from a list."""

    cdef object name, array
    cdef Kind kind
    cdef list objects
    cdef Py_ssize_t offset
    cdef Bytes present  # a bit for each row, or NULL if none is null
    cdef Bytes values, characters, characters_end

    def __cinit__(self, name, array, to_list):
        self.name, self.array, self.offset = name, array, array.offset
        self.kind = ARROW_KINDS.get(str(array.type), OBJECTS)
        buffers = array.buffers() if self.kind != OBJECTS else [None, None]
        if any([buffer is None for buffer in buffers[1:]]):
            self.kind, self.objects = OBJECTS, to_list(array)
            return
        self.present = <Bytes><size_t>(buffers[0].address if array.null_count else 0)
        self.values = <Bytes><size_t>buffers[1].address
        if self.kind == STRING or self.kind == LARGE_STRING:
            self.characters = <Bytes><size_t>buffers[2].address
            self.characters_end = self.characters + <Py_ssize_t>buffers[2].size

    cdef inline object value(self, Py_ssize_t row, Strings strings):
        cdef int64_t start, stop
        if self.kind == OBJECTS:
            return self.objects[row]
        row += self.offset
        if self.present != NULL and not self.present[row >> 3] & (1 << (row & 7)):
            return None
        if self.kind == INT32:
            return (<const int32_t *>self.values)[row]
        if self.kind == INT64:
            return (<const int64_t *>self.values)[row]
        if self.kind == DOUBLE:
            return (<const double *>self.values)[row]
        if self.kind == STRING:
            start, stop = (<const int32_t *>self.values)[row], (<const int32_t *>self.values)[row + 1]
        else:
            start, stop = (<const int64_t *>self.values)[row], (<const int64_t *>self.values)[row + 1]
        return strings.text(self.characters + start, stop - start, self.characters_end)


cdef class ArrowIterator:
    """Makes the dict of each row of an Arrow batch. `to_list` gives the values of an array."""

    cdef list columns
    cdef dict template
    cdef Strings strings
    cdef Py_ssize_t row, rows

    def __cinit__(self, table, names, to_list):
        self.columns = [Column(name, array, to_list) for name, array in zip(names, table.columns)]
        self.template, self.rows, self.strings = dict.fromkeys(names), len(table), Strings(len(table))

    def __iter__(self):
        return self

    def __next__(self):
        if self.row >= self.rows:
            raise StopIteration
        cdef Column column
        record = PyDict_Copy(self.template)
        for column in self.columns:
            PyDict_SetItem(record, column.name, column.value(self.row, self.strings))
        self.row += 1
        return record
