# An open-addressing hash table of byte strings, and the sorting of its keys.
#
# A Python dict spends most of its time on cache misses: the entry, the boxed key, the boxed value. Here a key
# of up to 15 bytes and its number share one 32-byte slot, so a pair costs one miss, which can be prefetched.

cdef enum:
    SHORT = 15
    LONG_MARK = 255

# It differs from process to process, like Python's own. No result depends on it: keys are sorted.
cdef uint64_t SEED = <uint64_t>hash("mrtree") ^ 0x9E3779B97F4A7C15ULL

cdef struct Slot:
    # A short key is its bytes, then zeros, and its size + 1 in the last byte. A long key is a hash, then its
    # size, with LONG_MARK in the last byte. So `high` is 0 only in an empty slot.
    uint64_t low, high
    int64_t value
    uint32_t at  # where a long key's bytes are
    uint32_t number  # from 1; the owner of the table says of what


cdef inline void set_key(Slot* key, const char* text, Py_ssize_t size) noexcept nogil:
    cdef uint64_t tail, both
    cdef Py_ssize_t at = 0
    if size <= SHORT:  # without branches, since the sizes of words cannot be predicted
        tail, both = load_before(text + size, size & 7), 0 - <uint64_t>(size >> 3)
        key.low = (load(text - 8 + (size & 8)) & both) | (tail & ~both)
        key.high = (tail & both) | <uint64_t>(size + 1) << 56
        return
    key.low, key.high = SEED, <uint64_t>size | <uint64_t>LONG_MARK << 56
    while at + 16 < size:
        key.low = mix(load(text + at) ^ SEED, load(text + at + 8) ^ swap_bytes(key.low))
        at += 16
    key.low = mix(load(text + size - 16) ^ SEED, load(text + size - 8) ^ swap_bytes(key.low))


cdef inline bint is_long(const Slot* key) noexcept nogil:
    return key.high >> 56 == LONG_MARK


cdef inline Py_ssize_t key_size(const Slot* key) noexcept nogil:
    return <uint32_t>key.high if is_long(key) else <Py_ssize_t>(key.high >> 56) - 1


cdef inline uint64_t key_hash(const Slot* key) noexcept nogil:
    return mix(mix(key.low ^ SEED, key.high ^ 0xE7037ED1A0B428DBULL), 0x8EBC6AF09C88C6E3ULL)


cdef struct Sortable:
    uint64_t prefix
    const char* text
    uint32_t size, slot


@cython.final
@cython.no_gc
cdef class KeySet:
    cdef char* memory
    cdef Slot* slots
    cdef uint64_t mask
    cdef Py_ssize_t count, room
    cdef Buffer long_keys

    def __cinit__(self):
        self.long_keys = Buffer()
        self.resize(64)

    def __dealloc__(self):
        free(self.memory)

    cdef int resize(self, Py_ssize_t capacity) except -1:
        # The slots come after the padding, and begin at a cache line; or if they are many, at a huge page.
        cdef size_t size = capacity * sizeof(Slot), boundary = 2 << 20 if size >> 21 else 64
        cdef char* memory = <char*>malloc(size + boundary + PADDING)
        if not memory:
            raise MemoryError
        cdef Slot* slots = <Slot*>((<size_t>memory + PADDING + boundary - 1) // boundary * boundary)
        prefer_huge_pages(slots, size)
        memset(<char*>slots - PADDING, 0, size + PADDING)
        cdef uint64_t index, at, mask = capacity - 1
        for index in range(self.mask + 1 if self.memory else 0):
            if self.slots[index].high:
                at = key_hash(self.slots + index) & mask
                while slots[at].high:
                    at = (at + 1) & mask
                slots[at] = self.slots[index]
        free(self.memory)
        self.memory, self.slots, self.mask, self.room = memory, slots, mask, capacity * 5 // 8
        return 0

    cdef inline Slot* find(self, const Slot* key, uint64_t hash, const char* text) except NULL:
        """Return a key's slot, which is new and zero if it had none. Only a long key needs its `text`."""
        cdef Slot* slot
        while True:
            slot = self.slots + (hash & self.mask)
            if slot.low == key.low and slot.high == key.high:
                if not is_long(key) or memcmp(self.long_keys.data + slot.at, text, key_size(key)) == 0:
                    return slot
            elif not slot.high:
                return self.insert(slot, key, text)
            hash += 1

    cdef Slot* insert(self, Slot* slot, const Slot* key, const char* text) except NULL:
        if self.count == self.room:
            self.resize((self.mask + 1) * (4 if self.mask < 100_000 else 2))
            return self.find(key, key_hash(key), text)
        if is_long(key):
            if self.long_keys.size >> 32:
                raise MemoryError
            slot.at = self.long_keys.size
            self.long_keys.write(text, key_size(key))
        slot.low, slot.high = key.low, key.high
        self.count += 1
        return slot

    cdef Buffer in_order(self):
        """Return a `Sortable` for each key, in order."""
        cdef Buffer keys = Buffer(), spare = Buffer()
        cdef Sortable* key = <Sortable*>keys.extend(self.count * sizeof(Sortable))
        cdef Slot* slot
        cdef uint64_t index
        for index in range(self.mask + 1):
            slot = self.slots + index
            if slot.high:
                key.text = self.long_keys.data + slot.at if is_long(slot) else <char*>slot
                key.size, key.slot = key_size(slot), index
                key.prefix = sort_prefix(key.text, key.size, 0)
                key += 1
        radix_sort(<Sortable*>keys.data, <Sortable*>spare.extend(keys.size), self.count, 0)
        return keys


cdef int compare_sortables(const void* a, const void* b) noexcept nogil:
    return compare((<Sortable*>a).text, (<Sortable*>a).size, (<Sortable*>b).text, (<Sortable*>b).size)


cdef void insertion_sort(Sortable* keys, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t index, at
    cdef Sortable key
    for index in range(1, count):
        key, at = keys[index], index
        while at and (
            keys[at - 1].prefix > key.prefix
            or keys[at - 1].prefix == key.prefix and compare_sortables(keys + at - 1, &key) > 0
        ):
            keys[at] = keys[at - 1]
            at -= 1
        keys[at] = key


cdef void radix_sort(Sortable* keys, Sortable* spare, Py_ssize_t count, int depth) noexcept nogil:
    """Sort keys whose first `depth` bytes are equal, by the next byte and then by the rest."""
    cdef uint32_t ends[256]
    cdef Py_ssize_t index, start = 0
    cdef int byte, shift = 56 - 8 * (depth % 8)
    if depth and depth % 8 == 0:
        for index in range(count):
            keys[index].prefix = sort_prefix(keys[index].text, keys[index].size, depth)
    if count <= 24:
        insertion_sort(keys, count)
        return
    if depth == 128:  # to bound the stack
        qsort(keys, count, sizeof(Sortable), compare_sortables)
        return
    memset(ends, 0, sizeof(ends))
    for index in range(count):
        ends[keys[index].prefix >> shift & 255] += 1
    if ends[keys[0].prefix >> shift & 255] == count:
        radix_sort(keys, spare, count, depth + 1)
        return
    for byte in range(256):
        ends[byte], start = start, start + ends[byte]
    for index in range(count):
        byte = keys[index].prefix >> shift & 255
        spare[ends[byte]] = keys[index]
        ends[byte] += 1
    memcpy(keys, spare, count * sizeof(Sortable))
    start = 0
    for byte in range(256):
        if ends[byte] - start > 1:
            radix_sort(keys + start, spare, ends[byte] - start, depth + 1)
        start = ends[byte]


@cython.final
@cython.no_gc
cdef class Dictionary:
    """Numbers distinct strings from 0, so that a list holds a small code in place of each."""

    cdef KeySet codes
    cdef Strings entries

    def __cinit__(self):
        self.codes, self.entries = KeySet(), Strings()

    cdef int64_t code(self, const char* text, Py_ssize_t size) except -1:
        cdef Slot key
        set_key(&key, text, size)
        cdef Slot* slot = self.codes.find(&key, key_hash(&key), text)
        if not slot.number:
            self.entries.append(text, size)
            slot.number = self.entries.count
        return slot.number - 1
