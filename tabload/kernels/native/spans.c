/* The items of chosen lists or strings, end to end. */
#include "records.h"

enum { AHEAD = 24, RING = 32 };

/* Where a span starts, and how many bytes its buffer has from there on. */
typedef struct {
    uintptr_t from;
    size_t available;
} Place;

INLINE int locate(const Records *heap, size_t size, const void *starts, const void *offsets,
                  size_t i, Place *ring) {
    uint64_t start = load64(starts, i), end = heap->total;
    uintptr_t origin = heap->joined ? 0 : (uintptr_t)heap->buffer.buf;
    if (start > end) return -1;
    if (heap->joined && start < end) {
        size_t part = part_of(heap->joined, start);
        origin = heap->joined->origins[part], end = heap->joined->ends[part];
    }
    uintptr_t from = origin + start * size;
    size_t bytes = (load64(offsets, i + 1) - load64(offsets, i)) * size;
    ring[i % RING] = (Place){from, (end - start) * size};
    PREFETCH_TO_L2(from);
    PREFETCH_TO_L2(from + MIN(bytes, LINE));
    PREFETCH_TO_L2(from + MIN(bytes, 2 * LINE));
    return 0;
}

static int copy_spans(const Records heap, size_t size, const void *starts, const void *offsets,
                      size_t rows, char *out, size_t room) {
    Place ring[RING];
    for (size_t i = 0; i < MIN(AHEAD, rows); i++)
        if (locate(&heap, size, starts, offsets, i, ring)) return -1;
    uint64_t begin = load64(offsets, 0);
    for (size_t i = 0; i < rows; i++) {
        if (i + AHEAD < rows && locate(&heap, size, starts, offsets, i + AHEAD, ring)) return -1;
        uint64_t end = load64(offsets, i + 1);
        size_t bytes = (end - begin) * size, available = ring[i % RING].available;
        if (begin > end || end > room || bytes > available) return -1;
        const char *from = (const char *)ring[i % RING].from;
        char *to = out + begin * size;
        /* Random lengths defeat branch prediction. Where there is room, copy a fixed amount:
         * the next span overwrites the excess. */
        if (bytes <= 128 && (room - begin) * size >= 128 && available >= 128)
            memcpy(to, from, 128);
        else if (bytes)
            memcpy(to, from, bytes);
        begin = end;
    }
    return 0;
}

PyObject *gather_spans(PyObject *self, PyObject *args) {
    Py_buffer starts, offsets, out;
    Py_ssize_t size;
    PyObject *object, *result = NULL;
    if (!PyArg_ParseTuple(args, "Ony*y*w*", &object, &size, &starts, &offsets, &out)) return NULL;
    size_t rows = (size_t)starts.len / 8;
    Records heap;
    if (size < 1 || (size_t)offsets.len / 8 != rows + 1 || load64(offsets.buf, 0) != 0 ||
        out.len % size || load64(offsets.buf, rows) != (size_t)(out.len / size)) {
        fail(PyExc_ValueError, "the offsets do not cover the output");
    } else if (!open_records(object, size, &heap)) {
        int status;
        Py_BEGIN_ALLOW_THREADS
        status = copy_spans(heap, size, starts.buf, offsets.buf, rows, out.buf, out.len / size);
        Py_END_ALLOW_THREADS
        close_records(&heap);
        result = status ? fail(PyExc_IndexError, "a span is out of range") : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&starts);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&out);
    return result;
}
