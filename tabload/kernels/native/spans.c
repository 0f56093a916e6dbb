/* The items of chosen lists or strings, end to end. */
#include "records.h"

enum { AHEAD = 24, BLOCK = 1024 };

/* Where a span starts, and how many bytes its buffer has from there on. */
typedef struct {
    uintptr_t from;
    size_t available;
} Place;

/* In a loop of its own, so that no prefetch has to wait for a look-up. */
static int locate(const Records *heap, size_t size, const char *starts, size_t count,
                  Place *restrict places) {
    const Concat *whole = heap->whole;
    for (size_t i = 0; i < count; i++) {
        uint64_t start = load64(starts, i), end = heap->total;
        uintptr_t origin = whole ? 0 : (uintptr_t)heap->buffer.buf;
        if (start > end) return -1;
        if (whole && start < end) {
            size_t part = part_of(whole, start);
            origin = whole->origins[part], end = whole->ends[part];
        }
        places[i] = (Place){origin + start * size, (end - start) * size};
    }
    return 0;
}

static int copy_spans(const Records *heap, size_t size, const char *starts, const void *offsets,
                      size_t rows, char *out, size_t room) {
    Place places[BLOCK + AHEAD];
    uint64_t begin = load64(offsets, 0);
    for (size_t i = 0; i < rows; i++) {
        size_t count = MIN(BLOCK + AHEAD, rows - i);
        if (i % BLOCK == 0 && locate(heap, size, starts + 8 * i, count, places)) return -1;
        const Place *place = places + i % BLOCK;
        uint64_t end = load64(offsets, i + 1);
        size_t bytes = (end - begin) * size;
        if (begin > end || end > room || bytes > place->available) return -1;
        if (i + AHEAD < rows) {
            uintptr_t next = place[AHEAD].from;
            size_t later = (load64(offsets, i + AHEAD + 1) - load64(offsets, i + AHEAD)) * size;
            PREFETCH_TO_L2(next);
            PREFETCH_TO_L2(next + MIN(later, LINE));
            PREFETCH_TO_L2(next + MIN(later, 2 * LINE));
        }
        char *to = out + begin * size;
        /* Random lengths defeat branch prediction. Where there is room, copy a fixed amount:
         * the next span overwrites the excess. */
        if (bytes <= 128 && (room - begin) * size >= 128 && place->available >= 128)
            memcpy(to, (const char *)place->from, 128);
        else if (bytes)
            memcpy(to, (const char *)place->from, bytes);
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
        status = copy_spans(&heap, size, starts.buf, offsets.buf, rows, out.buf, out.len / size);
        Py_END_ALLOW_THREADS
        close_records(&heap);
        result = status ? fail(PyExc_IndexError, "a span is out of range") : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&starts);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&out);
    return result;
}
