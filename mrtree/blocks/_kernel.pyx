# cython: boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The compiled loops that run once for each pair: check, fold, sort, merge and encode.

They handle the common cases only: keys that are all strings, all 64-bit integers or all flat tuples of those,
under a sum, a count or a list. Each function refuses anything else before it changes a thing, and the Python
code in `tables` and `merge`, which defines the results, takes over. `packed` describes the stored form.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.unicode cimport (
    Py_UNICODE_ISSPACE, PyUnicode_DATA, PyUnicode_DecodeUTF8, PyUnicode_GET_LENGTH, PyUnicode_KIND, PyUnicode_READ,
)
from libc.math cimport fabs
from libc.stdint cimport INT64_MAX, UINT64_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, qsort, realloc
from libc.string cimport memchr, memcmp, memcpy, memset

include "_buffers.pxi"
include "_scalars.pxi"
include "_keyset.pxi"
include "_rows.pxi"
include "_table.pxi"
include "_packer.pxi"
