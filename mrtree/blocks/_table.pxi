# The table that folds a mapper's pairs.
#
# Adding has two steps. The first checks and encodes every pair, and may refuse the lot. The second cannot fail,
# and knows which slots it will need next, so it prefetches them.

cpdef enum Mode:
    SUM
    COUNT
    COLLECT

cdef enum:
    AHEAD = 16  # slots that are being fetched
    PARTS = 4  # floats that hold one key's exact sum
    LARGEST_BATCH = 1 << 30  # bytes of keys, so that an offset into them fits in 31 bits
    WORDS_AT_ONCE = 1024

cdef uint32_t IS_FLOAT = 0x80000000U  # in the `at` of a staged pair
cdef uint64_t ONES = 0x0101010101010101ULL


cdef inline uint64_t space_bits(uint64_t word) noexcept nogil:
    """Return a bit for each of eight bytes, set where `str.split` would split: at 9 to 13 and 28 to 32."""
    cdef uint64_t low = word & 127 * ONES  # adding 128 - n sets a byte's high bit if it is at least n
    cdef uint64_t found = (low + 119 * ONES) ^ (low + 114 * ONES) ^ (low + 100 * ONES) ^ (low + 95 * ONES)
    return ((found & ~word & 128 * ONES) >> 7) * 0x0102040810204080ULL >> 56


@cython.final
cdef class Table:
    """A sum, a count or a list for each key."""

    cdef Mode mode
    cdef int key_kind, item_kind
    cdef KeySet keys  # a slot's value is the total, or the length of the list
    cdef Buffer staged  # a `Slot` for each pair that is being added, whose `number` is its hash
    cdef Buffer staged_keys, scratch
    cdef uint64_t magnitude  # of all the integers. While it fits in 63 bits, so does every total
    cdef Buffer float_parts  # PARTS for each key that has floats, by the slot's number
    cdef dict float_rests  # {that number: what did not fit in its parts}
    cdef Py_ssize_t rest_count
    cdef Buffer items, item_keys  # every list item in the order that it came, and its slot's number
    cdef Dictionary dictionary
    cdef object last_item  # one object is often the value of many pairs in a row
    cdef int64_t last_code

    def __cinit__(self, Mode mode):
        self.mode, self.keys, self.dictionary, self.float_rests = mode, KeySet(), Dictionary(), {}
        self.staged, self.staged_keys, self.scratch = Buffer(), Buffer(), Buffer()
        self.float_parts, self.items, self.item_keys = Buffer(), Buffer(), Buffer()
        self.key_kind = STR
        self.last_item = self.float_rests  # which no caller has

    def __len__(self):
        return self.keys.count

    @property
    def weight(self):
        """The most bytes of memory that the table needs, while it is being sorted too."""
        cdef Strings entries = self.dictionary.entries
        return (
            110 * (self.keys.count + entries.count) + 2 * (self.keys.long_keys.size + entries.text.size)
            + 3 * self.items.size + 12 * self.float_parts.size + 100 * self.rest_count
        )

    def add(self, keys, values, bint checked):
        """Fold two lists, or a dict given as `keys`. Return False, having folded none, if a pair is unusual.

        A count takes any values if they are `checked`, that is, known to be fit for the store.
        """
        cdef Py_ssize_t index, position = 0, count = len(keys)
        cdef PyObject* key
        cdef PyObject* value
        cdef bint is_list = type(keys) is list
        if not (type(values) is list and len(values) == count if is_list else isinstance(keys, dict)):
            return False
        self.staged.size = self.staged_keys.size = 0
        cdef Slot* pairs = <Slot*>self.staged.extend(count * sizeof(Slot))
        for index in range(count):
            if is_list:
                key, value = <PyObject*>(<list>keys)[index], <PyObject*>(<list>values)[index]
            elif not PyDict_Next(keys, &position, &key, &value):
                return False
            if index == 0 and self.keys.count == 0:
                self.key_kind, self.item_kind = kind_of(<object>key), kind_of(<object>value)
                self.last_item = self.float_rests
            if not self.stage_key(pairs + index, <object>key):
                return False
            if not self.stage_value(pairs + index, <object>value, checked):
                return False
        self.fold(pairs, count, self.staged_keys.data)
        return True

    cdef inline bint stage_key(self, Slot* pair, key) except -1:
        cdef Py_ssize_t start = self.staged_keys.size
        pair.at = start
        if (
            type(key) is str and self.key_kind == STR
            and PyUnicode_IS_COMPACT_ASCII(key) and PyUnicode_GET_LENGTH(key) <= SHORT
        ):
            set_key(pair, <char*>PyUnicode_DATA(key), PyUnicode_GET_LENGTH(key))
        elif write_sortable(self.staged_keys, key, self.key_kind) and self.staged_keys.size < LARGEST_BATCH:
            set_key(pair, self.staged_keys.data + start, self.staged_keys.size - start)
        else:
            return False
        pair.number = <uint32_t>key_hash(pair)
        return True

    cdef inline bint stage_value(self, Slot* pair, value, bint checked) except -1:
        cdef double real
        if self.mode == COLLECT:
            return self.stage_item(pair, value)
        if self.mode == COUNT:
            pair.value = 1
            return checked or value is None or type(value) in (int, str, float, bool, bytes)
        if type(value) is float:
            real = PyFloat_AS_DOUBLE(value)
            memcpy(&pair.value, &real, 8)
            pair.at |= IS_FLOAT
            return fabs(real) < 1e280  # so that no sum overflows. NaN fails too
        if not ((type(value) is int or type(value) is bool) and to_int(value, &pair.value)):
            return False
        return self.can_add(0 - <uint64_t>pair.value if pair.value < 0 else <uint64_t>pair.value)

    cdef inline bint can_add(self, uint64_t amount) noexcept:
        if amount > <uint64_t>INT64_MAX - self.magnitude:
            return False
        self.magnitude += amount
        return True

    cdef inline bint stage_item(self, Slot* pair, value) except -1:
        cdef double real
        if self.item_kind == INT:
            return type(value) is int and to_int(value, &pair.value)
        if self.item_kind == FLOAT and type(value) is float:
            real = PyFloat_AS_DOUBLE(value)
            memcpy(&pair.value, &real, 8)
            return True
        if value is not self.last_item:
            self.scratch.size = 0
            if not write_sortable(self.scratch, value, self.item_kind) or self.scratch.size > 1 << 20:
                return False
            self.last_code, self.last_item = self.dictionary.code(self.scratch.data, self.scratch.size), value
        pair.value = self.last_code
        return True

    cdef int fold(self, const Slot* pairs, Py_ssize_t count, const char* text) except -1:
        cdef KeySet keys = self.keys
        cdef Py_ssize_t index
        cdef const Slot* pair
        cdef Slot* slot
        for index in range(min(count, AHEAD)):
            prefetch(keys.slots + (pairs[index].number & keys.mask))
        for index in range(count):
            pair = pairs + index
            if index + AHEAD < count:
                prefetch(keys.slots + (pair[AHEAD].number & keys.mask))
            slot = keys.find(pair, pair.number, text + (pair.at & ~IS_FLOAT))
            if self.mode == COLLECT:
                if not slot.number:
                    slot.number = keys.count
                slot.value += 1
                self.items.write_int(pair.value)
                self.item_keys.write(&slot.number, 4)
            elif pair.at & IS_FLOAT:
                self.add_float(slot, pair)
            else:
                slot.value += pair.value
        return 0

    cdef int add_float(self, Slot* slot, const Slot* pair) except -1:
        """Add with no rounding: what one part's addition rounds off (Knuth's two-sum) goes to the next part."""
        cdef double rest = 0, total, added
        cdef int index
        if not slot.number:
            memset(self.float_parts.extend(8 * PARTS), 0, 8 * PARTS)
            slot.number = self.float_parts.size // (8 * PARTS)
        cdef double* parts = <double*>self.float_parts.data + PARTS * <Py_ssize_t>(slot.number - 1)
        memcpy(&rest, &pair.value, 8)
        for index in range(PARTS):
            total = parts[index] + rest
            added = total - parts[index]
            rest = (parts[index] - (total - added)) + (rest - added)
            parts[index] = total
            if index and rest == 0:
                return 0
        self.float_rests.setdefault(slot.number, []).append(rest)
        self.rest_count += 1
        return 0

    def add_words(self, str text not None):
        """Add 1 for each word of `text.split()`. Return False, having added none, if the table cannot."""
        cdef Buffer copy = self.staged_keys
        copy.size = self.staged.size = 0
        if self.mode != SUM or (self.keys.count and self.key_kind != STR) or len(text) > LARGEST_BATCH // 4:
            return False
        if not (write_utf8(copy, text, True) and self.can_add(copy.size)):
            return False
        self.key_kind = STR
        cdef Py_ssize_t size = copy.size, at = 0, index, edge_count = 0
        memset(copy.extend(64), c' ', 64)
        cdef Slot* pairs = <Slot*>self.staged.extend((WORDS_AT_ONCE + 32) * sizeof(Slot))
        cdef uint32_t edges[2 * WORDS_AT_ONCE + 64]  # where words begin and end, by turns
        cdef uint64_t spaces, changes, space_before = 1
        while at <= size:
            spaces = 0
            for index in range(8):
                spaces |= space_bits(load(copy.data + at + 8 * index)) << 8 * index
            changes, space_before = spaces ^ (spaces << 1 | space_before), spaces >> 63
            while changes:
                edges[edge_count] = at + lowest_bit(changes)
                edge_count += 1
                changes &= changes - 1
            at += 64
            if edge_count >= 2 * WORDS_AT_ONCE or at > size:
                for index in range(edge_count // 2):
                    set_key(pairs + index, copy.data + edges[2 * index], edges[2 * index + 1] - edges[2 * index])
                    pairs[index].at, pairs[index].value = edges[2 * index], 1
                    pairs[index].number = <uint32_t>key_hash(pairs + index)
                self.fold(pairs, edge_count // 2, copy.data)
                if edge_count % 2:  # a word goes on
                    edges[0] = edges[edge_count - 1]
                edge_count %= 2
        return True

    def rows(self):
        """Return the rows in key order, and {row: floats whose exact sum is still to be added to its total}."""
        cdef Rows rows = Rows.__new__(Rows)
        cdef Buffer in_order = self.keys.in_order(), values = Buffer(), places = Buffer()
        cdef Sortable* keys = <Sortable*>in_order.data
        cdef Py_ssize_t row, index, count = self.keys.count
        cdef int64_t* place = <int64_t*>places.extend(8 * (count + 1))  # of each list's next item
        cdef int64_t filled = 0
        cdef double* parts
        cdef Slot* slot
        cdef dict floats = {}
        rows.list_starts.write_int(0)
        for row in range(count):
            if row + AHEAD < count:
                prefetch(self.keys.slots + keys[row + AHEAD].slot)
            slot = self.keys.slots + keys[row].slot
            rows.keys.append(keys[row].text, keys[row].size)
            if self.mode == COLLECT:
                place[slot.number] = filled
                filled += slot.value
                rows.list_starts.write_int(filled)
                continue
            values.write_int(slot.value)
            if slot.number:
                parts = <double*>self.float_parts.data + PARTS * <Py_ssize_t>(slot.number - 1)
                floats[row] = [parts[index] for index in range(PARTS) if parts[index] or not index]
                floats[row] += self.float_rests.get(slot.number, ())
        values.extend(8 * filled)
        cdef uint32_t* item_keys = <uint32_t*>self.item_keys.data
        for index in range(filled):
            values.ints()[place[item_keys[index]]] = self.items.ints()[index]
            place[item_keys[index]] += 1
        rows.key_kind, rows.value_kind = self.key_kind, self.item_kind if self.mode == COLLECT else TOTAL
        rows.stop, rows.owner = count, values
        rows.values.data, rows.values.width = values.data, 8
        rows.entries = self.dictionary.entries
        return rows, floats
