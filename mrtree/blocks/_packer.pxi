# Merging sorted rows into packed blocks, with no Python object made for a row.

cpdef enum Pause:  # why a merge returned
    NEEDS_ROWS  # one of the sources has been read to its stop
    BLOCK_IS_FULL
    UNUSUAL_ROW  # the next row's total is past 64 bits, or its list belongs in blocks of its own


cdef struct Source:
    void* rows
    const char* text
    const int64_t* starts
    Column values
    Py_ssize_t at, stop


cdef inline const char* head(const Source* source) noexcept nogil:
    return source.text + source.starts[source.at]


cdef inline Py_ssize_t head_size(const Source* source) noexcept nogil:
    return source.starts[source.at + 1] - source.starts[source.at]


cdef Py_ssize_t shared_prefix(const Source* sources, Py_ssize_t count) noexcept nogil:
    """Return how many bytes all the keys begin with, as URLs and paths do. Comparisons can skip them."""
    cdef Py_ssize_t index, row, end, same, shared = head_size(sources)
    cdef const Source* source
    for index in range(count):
        source = sources + index
        for end in range(2):
            row, same = source.stop - 1 if end else source.at, 0
            shared = min(shared, source.starts[row + 1] - source.starts[row])
            while same < shared and source.text[source.starts[row] + same] == head(sources)[same]:
                same += 1
            shared = same
    return shared


cdef inline Py_ssize_t keep_least(Source** tied, Py_ssize_t count, Py_ssize_t compared) noexcept nogil:
    """Keep the sources with the least key, of some whose first `compared` bytes are equal. Return how many."""
    cdef Py_ssize_t index, order, size, kept = 1
    for index in range(1, count):
        size = head_size(tied[index])
        order = size - head_size(tied[0])
        if size > compared or size - order > compared:
            order = compare(head(tied[index]), size, head(tied[0]), size - order)
        if order < 0:
            kept = 0
        if order <= 0:
            tied[kept] = tied[index]
            kept += 1
    return kept


@cython.final
cdef class Packer:
    """Builds one block after another from the rows that it merges. Each `Rows` may meet only one packer."""

    cdef int key_kind, value_kind
    cdef Py_ssize_t most_rows, most_bytes, longest_list
    cdef Strings keys
    cdef Buffer values, list_starts
    cdef Dictionary dictionary
    cdef int64_t block_number  # in the high half of a `Rows.recoded`, which holds only for that block

    def __cinit__(self, kinds, Py_ssize_t most_rows, Py_ssize_t most_bytes, Py_ssize_t longest_list):
        self.key_kind, self.value_kind = kinds
        self.most_rows, self.most_bytes, self.longest_list = most_rows, most_bytes, longest_list
        self.values, self.list_starts = Buffer(), Buffer()
        self.begin_block()

    cdef int begin_block(self) except -1:
        self.keys, self.dictionary = Strings(), Dictionary()
        self.values.size = self.list_starts.size = 0
        self.block_number += 1
        return self.list_starts.write_int(0)

    @property
    def kinds(self):
        return self.key_kind, self.value_kind

    def __len__(self):
        return self.keys.count

    def merge(self, list all_rows not None):
        """Join rows in key order, and move each source's `at` past them, until a `Pause`, which it returns."""
        cdef Py_ssize_t index, count = len(all_rows)
        cdef Buffer memory = Buffer()
        cdef Source* source
        cdef Source* sources = <Source*>memory.extend(count * (sizeof(Source) + 8 + sizeof(Source*)))
        cdef Rows rows
        for index in range(count):
            rows = <Rows?>all_rows[index]
            if rows.kinds != self.kinds or not 0 <= rows.at < rows.stop <= rows.keys.count:
                raise ValueError("these rows cannot be merged")
            if rows.recoded is None:
                rows.recoded = Buffer()
                memset(rows.recoded.extend(8 * rows.entries.count), 0, 8 * rows.entries.count)
            source = sources + index
            source.rows, source.text, source.starts = <void*>rows, rows.keys.text.data, rows.keys.starts.ints()
            source.values, source.at, source.stop = rows.values, rows.at, rows.stop
        cdef uint64_t* prefixes = <uint64_t*>(sources + count)
        pause = self.merge_sources(sources, count, prefixes, <Source**>(prefixes + count)) if count else NEEDS_ROWS
        for index in range(count):
            (<Rows>sources[index].rows).at = sources[index].at
        return pause

    cdef int merge_sources(self, Source* sources, Py_ssize_t count, uint64_t* prefixes, Source** tied) except -1:
        # Scanning an array of numbers is quicker than a heap, whose branches cannot be predicted, and it finds
        # all the sources of a key at once.
        cdef Py_ssize_t index, ties, skip = shared_prefix(sources, count)
        cdef uint64_t least
        cdef Source* source
        cdef bint needs_rows = False
        for index in range(count):
            prefixes[index] = sort_prefix(head(sources + index), head_size(sources + index), skip)
        while not needs_rows:
            least, ties = UINT64_MAX, 0
            for index in range(count):
                least = min(least, prefixes[index])
            for index in range(count):
                tied[ties] = sources + index
                ties += prefixes[index] == least
            ties = keep_least(tied, ties, skip + 8)
            if not (self.add_total(tied, ties) if self.value_kind == TOTAL else self.add_list(tied, ties)):
                return UNUSUAL_ROW
            self.keys.append(head(tied[0]), head_size(tied[0]))
            for index in range(ties):
                source = tied[index]
                source.at += 1
                if source.at == source.stop:
                    needs_rows = True
                else:
                    prefixes[source - sources] = sort_prefix(head(source), head_size(source), skip)
            if self.keys.count >= self.most_rows or self.estimated_bytes() >= self.most_bytes:
                return BLOCK_IS_FULL
        return NEEDS_ROWS

    cdef inline Py_ssize_t estimated_bytes(self) noexcept:
        cdef Py_ssize_t values = self.values.size // (4 if is_coded(self.value_kind) else 1)
        return self.keys.text.size + values + self.dictionary.entries.text.size

    cdef inline bint add_total(self, Source** tied, Py_ssize_t count) except -1:
        cdef int64_t total = 0
        cdef Py_ssize_t index
        for index in range(count):
            if add_overflows(total, number_at(tied[index].values, tied[index].at), &total):
                return False
        self.values.write_int(total)
        return True

    cdef bint add_list(self, Source** tied, Py_ssize_t count) except -1:
        cdef Py_ssize_t index, length = 0, text_bytes = 0
        cdef int64_t* span
        for index in range(count):
            span = (<Rows>tied[index].rows).list_starts.ints() + tied[index].at
            length += span[1] - span[0]
            text_bytes += (<Rows>tied[index].rows).entries.text.size
        if length > self.longest_list or (text_bytes > 4 * self.most_bytes and self.is_heavy(tied, count)):
            return False
        for index in range(count):
            self.copy_list(<Rows>tied[index].rows, tied[index].at)
        self.list_starts.write_int(self.values.size // 8)
        return True

    cdef bint is_heavy(self, Source** tied, Py_ssize_t count) except -1:
        """Return whether the items of the next row are too large for one block."""
        cdef Py_ssize_t index, item, size = 0
        cdef Rows rows
        for index in range(count):
            rows = <Rows>tied[index].rows
            for item in range(rows.list_starts.ints()[tied[index].at], rows.list_starts.ints()[tied[index].at + 1]):
                size += rows.entries.size(number_at(rows.values, item))
        return size > 4 * self.most_bytes

    cdef int copy_list(self, Rows rows, Py_ssize_t row) except -1:
        cdef Py_ssize_t index, start = rows.list_starts.ints()[row]
        cdef Py_ssize_t length = rows.list_starts.ints()[row + 1] - start
        cdef int64_t* to = <int64_t*>self.values.extend(8 * length)
        cdef int64_t* recoded = rows.recoded.ints()
        cdef int64_t code, block_number = self.block_number
        cdef Column values = rows.values
        if not is_coded(self.value_kind):
            for index in range(length):
                to[index] = number_at(values, start + index)
            return 0
        for index in range(length):
            code = number_at(values, start + index)
            if recoded[code] >> 32 != block_number:
                recoded[code] = block_number << 32 | self.dictionary.code(rows.entries.at(code), rows.entries.size(code))
            to[index] = <uint32_t>recoded[code]
        return 0

    def take_block(self):
        """Return (the block, its count of rows, its first key, its last key), and begin the next block."""
        cdef Buffer out = Buffer()
        cdef Strings keys = self.keys
        cdef Py_ssize_t last = keys.count - 1
        if last < 0:
            raise ValueError("a block needs a row")
        out.write_byte(MARK)
        out.write_byte(self.key_kind)
        out.write_byte(self.value_kind)
        write_strings(out, keys)
        if self.value_kind != TOTAL:
            write_lengths(out, self.list_starts.ints(), keys.count)
        write_column(out, self.values.ints(), self.values.size // 8)
        if is_coded(self.value_kind):
            write_strings(out, self.dictionary.entries)
        self.begin_block()
        return (
            out.data[:out.size],
            keys.count,
            read_sortable(keys.at(0), keys.size(0), self.key_kind),
            read_sortable(keys.at(last), keys.size(last), self.key_kind),
        )
