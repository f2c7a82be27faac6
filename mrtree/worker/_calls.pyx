# cython: boundscheck=False, wraparound=False, auto_pickle=False
"""The compiled loop around a mapper. Its Python twin, `serial.PythonCallLoop`, documents the interface."""

from collections import Counter, defaultdict
from itertools import chain

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_GET_SIZE
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport int64_t

cdef extern from *:
    """
    #include <time.h>
    #ifdef CLOCK_MONOTONIC_COARSE
    #define COARSE_CLOCK CLOCK_MONOTONIC_COARSE
    #else
    #define COARSE_CLOCK CLOCK_MONOTONIC
    #endif
    static inline int64_t read_clock(int (*read)(clockid_t, struct timespec*), clockid_t clock) {
        struct timespec time;
        read(clock, &time);
        return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    }
    #define precise_time() read_clock(clock_gettime, CLOCK_MONOTONIC)
    #define coarse_time() read_clock(clock_gettime, COARSE_CLOCK)
    #define coarse_step() read_clock(clock_getres, COARSE_CLOCK)
    """
    int64_t precise_time() noexcept
    int64_t coarse_time() noexcept
    int64_t coarse_step() noexcept
    bint PyGen_CheckExact(object)

cdef enum:
    MOST_CALLS = 8192  # between two folds
    MOST_TEXT = 1 << 18  # characters
    TINY_CALL = 3000  # nanoseconds; reading the precise clock would add a hundredth to such a call
    TINY_STREAK = 8

cdef int64_t COARSE_STEP = coarse_step()


cdef struct Stopwatch:
    # After a streak of tiny calls only the coarse clock is read, which costs a fifth as much, until it ticks.
    int64_t now, tick
    int streak


cdef inline int64_t lap(Stopwatch* watch) noexcept:
    """Return the nanoseconds since the last lap. After a streak of tiny calls, it is a lower bound."""
    cdef int64_t took, then = watch.now
    if watch.streak == TINY_STREAK:
        took = coarse_time() - watch.tick
        if took == 0:
            return 0
        watch.now, watch.streak = precise_time(), 0
        return max(took - COARSE_STEP, 0)
    watch.now = precise_time()
    took = watch.now - then
    watch.streak = watch.streak + 1 if took < TINY_CALL else 0
    if watch.streak == TINY_STREAK:
        watch.tick = coarse_time()
    return took


cpdef take_pairs(pairs, list keys, list values, Py_ssize_t most):
    """Move 2-tuples from an iterator to two lists of at most `most`. Return the rest of it, or None."""
    for pair in pairs:
        if type(pair) is tuple and PyTuple_GET_SIZE(pair) == 2 and PyList_GET_SIZE(keys) < most:
            keys.append(<object>PyTuple_GET_ITEM(pair, 0))
            values.append(<object>PyTuple_GET_ITEM(pair, 1))
        elif type(pair) is list and PyList_GET_SIZE(pair) == 2 and PyList_GET_SIZE(keys) < most:
            keys.append((<list>pair)[0])
            values.append((<list>pair)[1])
        else:
            return chain([pair], pairs)
    return None


@cython.final
cdef class CallLoop:
    cdef readonly list keys, values, texts
    cdef readonly Py_ssize_t count
    cdef object function, after_call, restore, word_counts, counter, default_dict
    cdef list disturbed
    cdef int64_t[::1] cursor
    cdef double slow
    cdef Py_ssize_t text_length
    cdef int64_t offsets[MOST_CALLS]
    cdef Py_ssize_t ends[MOST_CALLS]

    def __cinit__(self, function, cursor, after_call, list disturbed not None, restore, word_counts, double slow):
        self.function, self.cursor, self.after_call = function, cursor, after_call
        self.disturbed, self.restore, self.word_counts, self.slow = disturbed, restore, word_counts, slow
        self.counter, self.default_dict = Counter, defaultdict
        self.keys, self.values, self.texts = [], [], []
        if len(cursor) != 1:
            raise ValueError("the cursor is one integer")

    @property
    def end(self):
        return self.ends[self.count - 1] if self.count else 0

    def calls(self):
        return [(self.offsets[index], self.ends[index]) for index in range(self.count)]

    def clear(self):
        del self.keys[:], self.values[:], self.texts[:]
        self.count = self.text_length = 0

    def run(self, calls, Py_ssize_t enough, Py_ssize_t most, double seconds_left):
        cdef Stopwatch watch = Stopwatch(precise_time(), 0, 0)
        cdef int64_t offset, took, slow = <int64_t>(self.slow * 1e9)
        cdef int64_t due = watch.now + <int64_t>(min(max(seconds_left, -1.0), 1e6) * 1e9)
        if self.count == MOST_CALLS:
            return True
        for offset, argument in calls:
            self.cursor[0] = offset
            try:
                rest = self.function(argument)
                if rest is not None and most:
                    rest = self.take(rest, most)
                if self.disturbed and (rest is None or self.takes_text(rest)):
                    self.restore()
                took = lap(&watch)
                if not most or took >= slow or watch.now >= due or not (rest is None or self.takes_text(rest)):
                    return offset, argument, rest, took * 1e-9, None
                if self.after_call is not None:
                    self.after_call(argument)
            except BaseException as error:
                return offset, argument, None, lap(&watch) * 1e-9, error
            if rest is not None:
                self.texts.append(text := rest.text)
                self.text_length += len(text)
            self.offsets[self.count], self.ends[self.count] = offset, PyList_GET_SIZE(self.keys)
            self.count += 1
            if PyList_GET_SIZE(self.keys) >= enough or self.count == MOST_CALLS or self.text_length > MOST_TEXT:
                return True
        return False

    cdef inline bint takes_text(self, result) noexcept:
        return type(result) is self.word_counts

    cdef inline take(self, result, Py_ssize_t most):
        """Move the pairs of a call's result to the columns. Return what could not be moved, or None."""
        cdef Py_ssize_t position = 0
        cdef PyObject* key
        cdef PyObject* value
        if PyGen_CheckExact(result):
            return take_pairs(result, self.keys, self.values, most)
        if type(result) is list:
            return take_pairs(iter(result), self.keys, self.values, most)
        if type(result) is not dict and type(result) is not self.counter and type(result) is not self.default_dict:
            return result
        if PyList_GET_SIZE(self.keys) + len(result) > most:
            return result
        while PyDict_Next(result, &position, &key, &value):
            self.keys.append(<object>key)
            self.values.append(<object>value)
        return None
