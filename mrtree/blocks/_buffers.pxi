# Growing arrays of bytes, integers and strings, and the bit operations that the other files share.

cdef extern from *:
    """
    #if !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "mrtree's kernel needs a little-endian processor"
    #endif
    static inline uint64_t mix(uint64_t a, uint64_t b) {
        __uint128_t product = (__uint128_t)a * b;
        return (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    #include <sys/mman.h>
    static void prefer_huge_pages(void* memory, size_t size) {
    #ifdef MADV_HUGEPAGE
        uintptr_t page = 2 << 20, start = ((uintptr_t)memory + page - 1) & -page;
        uintptr_t stop = ((uintptr_t)memory + size) & -page;
        if (start < stop) madvise((void*)start, stop - start, MADV_HUGEPAGE);
    #endif
    }
    """
    # For memory that is about to be filled: a fault for each small page would cost more than the filling.
    void prefer_huge_pages(void* memory, size_t size) noexcept nogil
    uint64_t mix(uint64_t a, uint64_t b) noexcept nogil
    uint64_t swap_bytes "__builtin_bswap64"(uint64_t) noexcept nogil
    int lowest_bit "__builtin_ctzll"(uint64_t) noexcept nogil
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*) noexcept nogil
    bint PyUnicode_IS_COMPACT_ASCII(object)

# Every string that the kernel reads has this many readable bytes before it: a Buffer's padding, or the header
# of a Python object. So a short string is loaded with one read that ends where it ends, and no loop.
cdef enum:
    PADDING = 8


cdef inline uint64_t load(const char* at) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, at, 8)
    return word


cdef inline uint64_t load_before(const char* end, Py_ssize_t count) noexcept nogil:
    """Return the `count` (0 to 7) bytes before `end` as the low bytes of a word."""
    return (load(end - 8) >> 1) >> (63 - 8 * count)


cdef inline uint64_t sort_prefix(const char* text, Py_ssize_t size, Py_ssize_t skip) noexcept nogil:
    """Return the eight bytes after `skip` as a number that sorts as they do. Missing bytes are zero."""
    if size - skip >= 8:
        return swap_bytes(load(text + skip))
    return swap_bytes(load_before(text + size, size - skip)) if size > skip else 0


cdef inline int compare(const char* a, Py_ssize_t a_size, const char* b, Py_ssize_t b_size) noexcept nogil:
    cdef int order = memcmp(a, b, min(a_size, b_size))
    return order if order else (a_size > b_size) - (a_size < b_size)


@cython.final
@cython.no_gc
cdef class Buffer:
    """An array of bytes that grows. Growing moves it, so keep offsets into it and not pointers."""

    cdef char* data
    cdef Py_ssize_t size, capacity
    cdef bytes lender  # of `data`, if that is not the buffer's own

    def __cinit__(self):
        self.grow(56)

    def __dealloc__(self):
        if self.data and self.capacity:
            free(self.data - PADDING)

    cdef void borrow(self, bytes lender, const char* data, Py_ssize_t size) noexcept:
        """Make a new buffer a view of part of some bytes. It must not be written to after this."""
        free(self.data - PADDING)
        self.lender, self.data, self.size, self.capacity = lender, <char*>data, size, 0

    cdef int grow(self, Py_ssize_t needed) except -1:
        cdef Py_ssize_t capacity = max(needed, 2 * self.capacity)
        cdef char* moved = <char*>realloc(self.data - PADDING if self.data else NULL, capacity + PADDING)
        if not moved:
            raise MemoryError
        memset(moved, 0, PADDING)
        self.data, self.capacity = moved + PADDING, capacity
        return 0

    cdef inline char* extend(self, Py_ssize_t count) except NULL:
        """Add `count` bytes, which the caller must fill, and return where they are."""
        if self.size + count > self.capacity:
            self.grow(self.size + count)
        self.size += count
        return self.data + self.size - count

    cdef inline int write(self, const void* data, Py_ssize_t count) except -1:
        memcpy(self.extend(count), data, count)
        return 0

    cdef inline int write_byte(self, uint8_t byte) except -1:
        self.extend(1)[0] = <char>byte
        return 0

    cdef inline int write_int(self, int64_t number) except -1:
        return self.write(&number, 8)

    cdef inline int64_t* ints(self) noexcept:
        return <int64_t*>self.data


@cython.final
@cython.no_gc
cdef class Strings:
    """A list of byte strings, stored end to end."""

    cdef Buffer text, starts
    cdef Py_ssize_t count

    def __cinit__(self):
        self.text, self.starts = Buffer(), Buffer()
        self.starts.write_int(0)

    cdef inline const char* at(self, Py_ssize_t index) noexcept:
        return self.text.data + self.starts.ints()[index]

    cdef inline Py_ssize_t size(self, Py_ssize_t index) noexcept:
        return self.starts.ints()[index + 1] - self.starts.ints()[index]

    cdef inline int end_string(self) except -1:
        """Make what was written to `text` since the last string the next one."""
        self.count += 1
        return self.starts.write_int(self.text.size)

    cdef inline int append(self, const char* text, Py_ssize_t size) except -1:
        self.text.write(text, size)
        return self.end_string()


cdef struct Column:  # integers, in memory that something else owns
    const char* data
    int width  # 1, 2 or 4 bytes, unsigned; or 8, signed


cdef inline int64_t number_at(Column column, Py_ssize_t index) noexcept nogil:
    cdef uint16_t two = 0
    cdef uint32_t four = 0
    if column.width == 2:
        memcpy(&two, column.data + 2 * index, 2)
        return two
    if column.width == 1:
        return <uint8_t>column.data[index]
    if column.width == 4:
        memcpy(&four, column.data + 4 * index, 4)
        return four
    return <int64_t>load(column.data + 8 * index)


cdef int write_column(Buffer out, const int64_t* numbers, Py_ssize_t count) except -1:
    """Write a width, and the numbers in that many bytes each."""
    cdef uint64_t bits = 0
    cdef Py_ssize_t index
    for index in range(count):
        bits |= <uint64_t>numbers[index]
    cdef int width = 1 if bits >> 8 == 0 else 2 if bits >> 16 == 0 else 4 if bits >> 32 == 0 else 8
    out.write_byte(width)
    cdef char* to = out.extend(count * width + 8)
    for index in range(count):
        memcpy(to + index * width, numbers + index, 8)  # the next number overwrites the high bytes
    out.size -= 8
    return 0


cdef int write_lengths(Buffer out, const int64_t* starts, Py_ssize_t count) except -1:
    """Write the column of the differences between `count + 1` offsets."""
    cdef Buffer lengths = Buffer()
    cdef int64_t* to = <int64_t*>lengths.extend(8 * count)
    cdef Py_ssize_t index
    for index in range(count):
        to[index] = starts[index + 1] - starts[index]
    return write_column(out, to, count)
