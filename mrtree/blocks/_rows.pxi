# Sorted rows that are not Python objects: read from a packed block, or taken from a table.

cdef enum:
    MARK = 1  # the first byte of a packed block


cdef struct Reader:
    const char* at
    const char* end


cdef const char* take(Reader* reader, Py_ssize_t count) except NULL:
    if not 0 <= count <= reader.end - reader.at:
        damaged()
    reader.at += count
    return reader.at - count


cdef int read_column(Reader* reader, Py_ssize_t count, Column* column) except -1:
    column.width = take(reader, 1)[0]
    if column.width not in (1, 2, 4, 8) or count > reader.end - reader.at:
        damaged()
    column.data = take(reader, count * column.width)
    return 0


cdef Py_ssize_t read_starts(Reader* reader, Py_ssize_t count, Buffer starts) except -1:
    """Read a column of lengths into `starts` as `count + 1` offsets, and return the last."""
    cdef Column lengths
    cdef Py_ssize_t index
    cdef int64_t length
    read_column(reader, count, &lengths)
    starts.size = 0
    cdef int64_t* to = <int64_t*>starts.extend(8 * (count + 1))
    cdef int64_t total = 0, most = reader.end - reader.at
    to[0] = 0
    for index in range(count):
        length = number_at(lengths, index)
        if not 0 <= length <= most - total:
            damaged()
        total += length
        to[index + 1] = total
    return total


cdef Strings read_strings(Reader* reader, bytes block):
    cdef Strings strings = Strings()
    cdef uint32_t count = 0
    memcpy(&count, take(reader, 4), 4)
    strings.count = count
    cdef Py_ssize_t size = read_starts(reader, strings.count, strings.starts)
    strings.text.borrow(block, take(reader, size), size)
    return strings


cdef int write_strings(Buffer out, Strings strings) except -1:
    cdef uint32_t count = strings.count
    out.write(&count, 4)
    write_lengths(out, strings.starts.ints(), count)
    return out.write(strings.text.data, strings.text.size)


cdef inline char* put(char* to, const char* text, Py_ssize_t size) noexcept:
    memcpy(to, text, size)
    return to + size


@cython.final
cdef class Rows:
    """Rows in key order. As a sequence, it is their keys. A merge has still to read from `at` to `stop`."""

    cdef public Py_ssize_t at, stop
    cdef int key_kind, value_kind
    cdef Strings keys
    cdef Column values  # each row's total; or the items of all the lists, end to end
    cdef object owner  # of the memory of `values`
    cdef Buffer list_starts
    cdef Strings entries  # what the codes among `values` stand for
    cdef list decoded  # the entries that have been made objects
    cdef Buffer recoded  # the `Packer`'s note of the code that it gave each entry

    def __init__(self):
        raise TypeError("rows come from `read_block` or `Table.rows`")

    def __cinit__(self):
        self.keys, self.entries, self.list_starts = Strings(), Strings(), Buffer()

    @property
    def kinds(self):
        return self.key_kind, self.value_kind

    def __len__(self):
        return self.keys.count

    def __getitem__(self, Py_ssize_t index):
        if not 0 <= index < self.keys.count:
            raise IndexError(index)
        return read_sortable(self.keys.at(index), self.keys.size(index), self.key_kind)

    def columns(self, Py_ssize_t start, Py_ssize_t stop):
        """Return the keys and the values of some rows, as lists of objects."""
        if not 0 <= start <= stop <= self.keys.count:
            raise IndexError(stop)
        cdef Py_ssize_t row, index
        cdef int64_t* starts = self.list_starts.ints()
        keys = [read_sortable(self.keys.at(row), self.keys.size(row), self.key_kind) for row in range(start, stop)]
        if self.value_kind == TOTAL:
            return keys, [number_at(self.values, row) for row in range(start, stop)]
        if self.decoded is None:
            self.decoded = [None] * self.entries.count
        return keys, [
            [self.item(index) for index in range(starts[row], starts[row + 1])] for row in range(start, stop)
        ]

    cdef inline item(self, Py_ssize_t index):
        cdef int64_t number = number_at(self.values, index)
        cdef double real = 0
        if self.value_kind == INT:
            return number
        if self.value_kind == FLOAT:
            memcpy(&real, &number, 8)
            return real
        item = self.decoded[number]
        if item is None:
            item = read_sortable(self.entries.at(number), self.entries.size(number), self.value_kind)
            self.decoded[number] = item
        return item

    def json_lines(self):
        """Return the rows as JSON Lines, or None for lists of floats, whose digits are orjson's to choose."""
        if self.value_kind == FLOAT:
            return None
        if is_coded(self.value_kind):
            return self.coded_json_lines()
        cdef Buffer out = Buffer()
        cdef int64_t* starts = self.list_starts.ints()
        cdef Py_ssize_t row, index
        for row in range(self.keys.count):
            self.begin_line(out, row)
            if self.value_kind == TOTAL:
                write_json_int(out, number_at(self.values, row))
            else:
                for index in range(starts[row], starts[row + 1]):
                    out.write_byte(c'[' if index == starts[row] else c',')
                    write_json_int(out, number_at(self.values, index))
                out.write_byte(c']')
            out.write(b"}\n", 2)
        return out.data[:out.size]

    cdef int begin_line(self, Buffer out, Py_ssize_t row) except -1:
        out.write(b'{"key":', 7)
        write_json(out, self.keys.at(row), self.keys.size(row), self.key_kind)
        return out.write(b',"value":', 9)

    cdef bytes coded_json_lines(self):
        """Encode each entry once. The lines can be many times the block's size, so they are written in place."""
        cdef Strings heads = Strings(), items = Strings()
        cdef int64_t* starts = self.list_starts.ints()
        cdef Py_ssize_t row, index, code, size = 0
        for code in range(self.entries.count):
            write_json(items.text, self.entries.at(code), self.entries.size(code), self.value_kind)
            items.text.write_byte(c',')
            items.end_string()
        for row in range(self.keys.count):
            self.begin_line(heads.text, row)
            heads.text.write_byte(c'[')
            heads.end_string()
        for index in range(starts[self.keys.count]):
            size += items.size(number_at(self.values, index))
        cdef bytes lines = PyBytes_FromStringAndSize(NULL, size + heads.text.size + 2 * heads.count)
        cdef char* to = PyBytes_AS_STRING(lines)
        prefer_huge_pages(to, len(lines))
        for row in range(self.keys.count):
            to = put(to, heads.at(row), heads.size(row))
            for index in range(starts[row], starts[row + 1]):
                code = number_at(self.values, index)
                to = put(to, items.at(code), items.size(code))
            to = put(to - 1, b"]}\n", 3)  # over the last comma
        return lines


def read_block(bytes data not None):
    """Return the rows of a packed block. Raises ValueError if any size or code in it is out of bounds."""
    cdef Rows rows = Rows.__new__(Rows)
    cdef Reader reader = Reader(PyBytes_AS_STRING(data), PyBytes_AS_STRING(data) + len(data))
    cdef const char* head = take(&reader, 3)
    cdef Py_ssize_t index, items
    rows.key_kind, rows.value_kind, rows.owner = head[1], head[2], data
    if head[0] != MARK or not STR <= rows.key_kind <= TUPLE or not TOTAL <= rows.value_kind <= FLOAT:
        damaged()
    rows.keys = read_strings(&reader, data)
    rows.stop = items = rows.keys.count
    if rows.value_kind != TOTAL:
        items = read_starts(&reader, rows.stop, rows.list_starts)
        for index in range(rows.stop):
            if rows.list_starts.ints()[index] == rows.list_starts.ints()[index + 1]:
                damaged()
    read_column(&reader, items, &rows.values)
    if is_coded(rows.value_kind):
        rows.entries = read_strings(&reader, data)
        for index in range(items):
            if <uint64_t>number_at(rows.values, index) >= <uint64_t>rows.entries.count:
                damaged()
    if reader.at != reader.end:
        damaged()
    return rows
