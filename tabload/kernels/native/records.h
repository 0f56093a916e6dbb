/* Records of one size, in one buffer or in several that are numbered end to end. */
#pragma once
#include "common.h"

typedef struct {
    size_t stride, total, parts;
    uintptr_t *origins; /* for each part, where record 0 would be if the part reached back to it */
    uint64_t *ends;     /* the number after each part's last record */
    uint32_t *first;    /* for each run of 2**bits numbers, the first part that has one of them */
    int bits;
    Py_buffer *buffers;
} Concat;

/* An argument that is a buffer, or else what `concat` made. */
typedef struct {
    const Concat *whole;
    Py_buffer buffer;
    size_t total;
} Records;

int open_records(PyObject *object, Py_ssize_t stride, Records *records);
void close_records(Records *records);

/* `index` must be below the total. */
INLINE size_t part_of(const Concat *whole, uint64_t index) {
    size_t part = whole->first[index >> whole->bits];
    while (index >= whole->ends[part]) part++;
    return part;
}

INLINE uintptr_t concat_address(const Concat *whole, uint64_t index) {
    return whole->origins[part_of(whole, index)] + index * whole->stride;
}
