# cython: language_level=3, boundscheck=False, wraparound=False
"""The system calls that are made once for each local file. `local` and `folders` have the Python twins."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, qsort, realloc
from libc.string cimport memcpy, memset, strcmp, strlen
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDONLY, open as c_open
from posix.stat cimport S_ISREG, fstat, stat, struct_stat
from posix.unistd cimport close, read

import os

cdef extern from "Python.h":
    bytes PyUnicode_EncodeFSDefault(object)
    str PyUnicode_DecodeFSDefault(const char*)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR
    struct dirent:
        unsigned char d_type
        char d_name[1]
    enum: DT_REG, DT_UNKNOWN
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int closedir(DIR*)

cdef extern from * nogil:
    """
    #ifdef __APPLE__
    #define st_mtim st_mtimespec
    #define st_ctim st_ctimespec
    #endif
    #define NANOSECONDS(t) ((int64_t)((uint64_t)(t).tv_sec * 1000000000u + (uint64_t)(t).tv_nsec))
    #define mtime_ns(s) NANOSECONDS((s)->st_mtim)
    #define ctime_ns(s) NANOSECONDS((s)->st_ctim)
    #define clear_errno() (errno = 0)
    """
    int64_t mtime_ns(struct_stat*)
    int64_t ctime_ns(struct_stat*)
    void clear_errno()


cdef bytes _encoded(path):
    """Return a path as the system takes it, or None if no file can have this name."""
    try:
        encoded = PyUnicode_EncodeFSDefault(path)
    except UnicodeError:
        return None
    return encoded if <Py_ssize_t>strlen(encoded) == len(encoded) else None


def stat_all(paths):
    """Return the packed stamps of files, with zeros for a path that is not a regular file."""
    cdef list listed = list(paths)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, 48 * len(listed))
    cdef uint64_t* stamp = <uint64_t*>PyBytes_AS_STRING(packed)
    cdef struct_stat status
    cdef const char* name
    cdef int failure
    memset(stamp, 0, len(packed))
    for path in listed:
        encoded = _encoded(path)
        if encoded is not None:
            name = encoded
            failure = EINTR
            while failure == EINTR:
                PyErr_CheckSignals()
                with nogil:
                    failure = errno if stat(name, &status) else 0
            if not failure and S_ISREG(status.st_mode):
                stamp[0] = status.st_size
                stamp[1] = mtime_ns(&status)
                stamp[2] = ctime_ns(&status)
                stamp[3] = status.st_dev
                stamp[4] = status.st_ino
        stamp += 6
    return packed


def read_unchanged(path, tuple stamp not None):
    """Return the bytes of a file that is exactly as stamped, in four system calls, or else None."""
    encoded = _encoded(path)
    if encoded is None or len(stamp) != 6:
        return None
    cdef int64_t size = stamp[0], mtime = stamp[1], ctime = stamp[2]
    cdef uint64_t inode = stamp[4]
    if size < 0:
        return None
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    cdef char* buffer = PyBytes_AS_STRING(data)
    cdef const char* name = encoded
    cdef struct_stat status
    cdef bint unchanged = False
    cdef int fd
    with nogil:
        fd = c_open(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
        if fd >= 0:
            unchanged = (
                read(fd, buffer, size) == size
                and fstat(fd, &status) == 0
                and status.st_size == size
                and mtime_ns(&status) == mtime
                and ctime_ns(&status) == ctime
                and (status.st_ino == inode or inode == 0)
            )
            close(fd)
    return data if unchanged else None


cdef struct Entry:
    uint64_t key  # eight bytes of the name, after the start that all names share
    const char* name  # the byte before it is the entry's type


cdef int _compare(const void* first, const void* second) noexcept nogil:
    cdef const Entry* a = <const Entry*>first
    cdef const Entry* b = <const Entry*>second
    if a.key != b.key:
        return -1 if a.key < b.key else 1
    return strcmp(a.name, b.name)


cdef void _sort(Entry* entries, size_t count) noexcept nogil:
    """Sort by name. Comparing keys spares most of the cache misses of comparing the names themselves."""
    cdef size_t at, length, shared = strlen(entries[0].name)
    cdef const unsigned char* rest
    cdef int byte
    for at in range(count):
        length = 0
        while length < shared and entries[at].name[length] == entries[0].name[length]:
            length += 1
        shared = length
    for at in range(count):
        rest = <const unsigned char*>entries[at].name + shared
        entries[at].key = 0
        for byte in range(8):
            entries[at].key = entries[at].key << 8 | rest[0]
            rest += rest[0] != 0
    qsort(entries, count, sizeof(Entry), _compare)


def read_folder(str folder not None):
    """Return a folder's sorted names, and those of them that are not regular files."""
    encoded = _encoded(folder)
    if encoded is None:
        raise ValueError("embedded null byte")
    cdef DIR* directory = opendir(encoded)
    if directory == NULL:
        raise _os_error(errno, folder)
    cdef char* text = NULL  # each entry's type, name and a zero byte
    cdef char* grown
    cdef Entry* entries = NULL
    cdef dirent* entry
    cdef size_t used = 0, room = 0, count = 0, length, at
    cdef int failure = 0
    cdef list names = []
    cdef set others = set()
    try:
        with nogil:
            while True:
                clear_errno()
                entry = readdir(directory)
                if entry == NULL:
                    failure = errno
                    break
                if strcmp(entry.d_name, ".") == 0 or strcmp(entry.d_name, "..") == 0:
                    continue
                length = strlen(entry.d_name) + 2
                if used + length > room:
                    room = 2 * (room + length) + 4096
                    grown = <char*>realloc(text, room)
                    if grown == NULL:
                        raise MemoryError
                    text = grown
                text[used] = entry.d_type
                memcpy(text + used + 1, entry.d_name, length - 1)
                used += length
                count += 1
            if count and not failure:
                entries = <Entry*>realloc(NULL, count * sizeof(Entry))
                if entries == NULL:
                    raise MemoryError
                used = 0
                for at in range(count):
                    entries[at].name = text + used + 1
                    used += strlen(entries[at].name) + 2
                _sort(entries, count)
        if failure:
            raise _os_error(failure, folder)
        for at in range(count):
            name = PyUnicode_DecodeFSDefault(entries[at].name)
            names.append(name)
            if (entries[at].name - 1)[0] == DT_UNKNOWN:  # some file systems leave it to a stat
                path = os.path.join(folder, name)
                if os.path.islink(path) or not os.path.isfile(path):
                    others.add(name)
            elif (entries[at].name - 1)[0] != DT_REG:
                others.add(name)
    finally:
        closedir(directory)
        free(entries)
        free(text)
    names.sort()  # a quick pass, which only moves names that are not valid UTF-8
    return names, others


cdef _os_error(int number, str path):
    return OSError(number, os.strerror(number), path)
