# Keys and list items as bytes that sort in Python's order, and those bytes as objects or JSON again.

cdef enum:  # the kinds of keys and values, as in packed.py
    TOTAL = 0
    STR = 1
    INT = 2
    TUPLE = 3
    FLOAT = 4
    UNUSUAL = -1

cdef uint64_t SIGN = <uint64_t>1 << 63


cdef inline int kind_of(item) noexcept:
    if type(item) is str:
        return STR
    if type(item) is int:
        return INT
    return TUPLE if type(item) is tuple else FLOAT if type(item) is float else UNUSUAL


cdef inline bint is_coded(int kind) noexcept nogil:
    """Return whether list items of this kind are stored once each, and referred to by number."""
    return kind == STR or kind == TUPLE


cdef inline bint to_int(item, int64_t* number) except -1:
    cdef int overflow = 0
    number[0] = PyLong_AsLongLongAndOverflow(item, &overflow)
    return not overflow


cdef bint write_utf8(Buffer out, text, bint plain_spaces) except -1:
    """Write a `str`, unless it has a lone surrogate. With `plain_spaces`, non-ASCII white space becomes " "."""
    cdef Py_ssize_t index, length = PyUnicode_GET_LENGTH(text)
    cdef const void* data = PyUnicode_DATA(text)
    if PyUnicode_IS_COMPACT_ASCII(text):
        out.write(data, length)
        return True
    cdef int kind = PyUnicode_KIND(text)
    cdef uint8_t* to = <uint8_t*>out.extend(min(kind + 1, 4) * length)
    cdef uint32_t code
    for index in range(length):
        code = PyUnicode_READ(kind, <void*>data, index)
        if code < 0x80:
            to[0] = code
            to += 1
        elif plain_spaces and Py_UNICODE_ISSPACE(code):
            to[0] = c' '
            to += 1
        elif code < 0x800:
            to[0], to[1] = 0xC0 | code >> 6, 0x80 | code & 63
            to += 2
        elif 0xD800 <= code <= 0xDFFF:
            return False
        elif code < 0x10000:
            to[0], to[1], to[2] = 0xE0 | code >> 12, 0x80 | code >> 6 & 63, 0x80 | code & 63
            to += 3
        else:
            to[0], to[1] = 0xF0 | code >> 18, 0x80 | code >> 12 & 63
            to[2], to[3] = 0x80 | code >> 6 & 63, 0x80 | code & 63
            to += 4
    out.size = <char*>to - out.data
    return True


cdef bint write_sortable(Buffer out, item, int kind) except -1:
    """Write a key or a list item. Return False, with junk in `out`, if it is not a plain one of this kind."""
    cdef int64_t number = 0
    cdef Py_ssize_t start
    cdef int part_kind
    if kind_of(item) != kind:
        return False
    if kind == STR:
        return write_utf8(out, item, False)
    if kind == INT:
        return to_int(item, &number) and out.write_int(swap_bytes(<uint64_t>number ^ SIGN)) == 0
    if kind != TUPLE:
        return False
    for part in <tuple>item:
        part_kind = kind_of(part)
        if part_kind != STR and part_kind != INT:
            return False
        out.write_byte(1 if part_kind == INT else 2)
        start = out.size
        if not write_sortable(out, part, part_kind):
            return False
        if part_kind == STR:
            if memchr(out.data + start, 0, out.size - start):
                return False
            out.write_byte(0)
    return True


cdef int damaged() except -1:
    raise ValueError("a packed block is damaged")


cdef inline int64_t read_int(const char* text, Py_ssize_t size) except? -1:
    if size != 8:
        damaged()
    return <int64_t>(swap_bytes(load(text)) ^ SIGN)


cdef struct Part:  # of a tuple
    int kind
    const char* text
    Py_ssize_t size


cdef const char* read_part(const char* at, const char* end, Part* part) except NULL:
    """Describe the part of a tuple that begins at `at`, and return where the next begins."""
    cdef const char* stop = <const char*>memchr(at + 1, 0, end - at - 1) if at[0] == 2 else NULL
    if stop:
        part[0] = Part(STR, at + 1, stop - at - 1)
        return stop + 1
    if at[0] != 1 or end - at < 9:
        damaged()
    part[0] = Part(INT, at + 1, 8)
    return at + 9


cdef read_sortable(const char* text, Py_ssize_t size, int kind):
    if kind == STR:
        return PyUnicode_DecodeUTF8(text, size, NULL)
    if kind == INT:
        return read_int(text, size)
    cdef const char* end = text + size
    cdef Part part
    parts = []
    while text < end:
        text = read_part(text, end, &part)
        parts.append(read_sortable(part.text, part.size, part.kind))
    return tuple(parts)


cdef int write_json_int(Buffer out, int64_t number) except -1:
    cdef char digits[20]
    cdef int at = 20
    cdef uint64_t rest = 0 - <uint64_t>number if number < 0 else <uint64_t>number
    while rest or at == 20:
        at -= 1
        digits[at] = <char>(48 + rest % 10)
        rest //= 10
    if number < 0:
        out.write_byte(c'-')
    return out.write(digits + at, 20 - at)


cdef int write_json_string(Buffer out, const char* text, Py_ssize_t size) except -1:
    """Write a string with the escapes that orjson uses."""
    cdef const char* letters = b"uuuuuuuubtnufruuuuuuuuuuuuuuuuuu"  # of each control character's escape
    cdef const char* digits = b"0123456789abcdef"
    cdef Py_ssize_t index, start = 0
    cdef uint8_t byte
    out.write_byte(c'"')
    for index in range(size):
        byte = text[index]
        if byte < 32 or byte == c'"' or byte == c'\\':
            out.write(text + start, index - start)
            start = index + 1
            out.write_byte(c'\\')
            out.write_byte(letters[byte] if byte < 32 else byte)
            if byte < 32 and letters[byte] == c'u':
                out.write(b"00", 2)
                out.write_byte(digits[byte >> 4])
                out.write_byte(digits[byte & 15])
    out.write(text + start, size - start)
    return out.write_byte(c'"')


cdef int write_json(Buffer out, const char* text, Py_ssize_t size, int kind) except -1:
    if kind == STR:
        return write_json_string(out, text, size)
    if kind == INT:
        return write_json_int(out, read_int(text, size))
    cdef const char* end = text + size
    cdef Part part
    out.write_byte(c'[')
    while text < end:
        text = read_part(text, end, &part)
        write_json(out, part.text, part.size, part.kind)
        if text < end:
            out.write_byte(c',')
    return out.write_byte(c']')
