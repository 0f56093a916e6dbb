/* Runs of consecutive records into columns, for sliding windows. */
#include "records.h"

/* One field of `count` records. Each move may overshoot, since the next one overwrites that.
 * The records that lie `ahead` bytes further on, in a later run, are fetched meanwhile. */
INLINE void copy_fields(char *to, const char *from, size_t count, size_t stride, size_t width,
                        const size_t move, uintptr_t ahead) {
    size_t i = 0, exact = move > width ? 2 : 0;
    for (; i + 2 + exact <= count; i += 2, to += 2 * width, from += 2 * stride) {
        PREFETCH_TO_L2((uintptr_t)from + ahead);
        memcpy(to, from, move);
        memcpy(to + width, from + stride, move);
    }
    for (; i < count; i++, to += width, from += stride) copy(to, from, width);
}

static void copy_run(char *to, const char *from, size_t count, size_t stride, size_t width,
                     uintptr_t ahead) {
#define EXACTLY(w) copy_fields(to, from, count, stride, w, w, ahead)
#define MOVE(n) copy_fields(to, from, count, stride, width, n, ahead)
    if (width == stride) {
        for (size_t byte = 0; byte < 8 * LINE; byte += LINE)
            PREFETCH_TO_L2((uintptr_t)from + ahead + byte);
        memcpy(to, from, count * width);
    } else if (width > 8 && width <= 16) {
        MOVE(16);
    } else if (width > 16 && width <= 24) {
        MOVE(24);
    } else if (width > 24 && width <= 32) {
        MOVE(32);
    } else {
        BY_WIDTH(width, EXACTLY)
    }
}

/* The address of a record, and how many of the `count` from it on lie in the same buffer. */
INLINE const char *find(const Records *records, size_t stride, uint64_t start, size_t *count) {
    const Concat *whole = records->whole;
    if (!whole) return (const char *)records->buffer.buf + start * stride;
    *count = MIN(*count, whole->ends[part_of(whole, start)] - start);
    return (const char *)concat_address(whole, start);
}

static int copy_runs(const Records *records, size_t stride, const void *starts, const void *counts,
                     size_t runs, size_t length, const Field *fields, size_t field_count) {
    for (size_t run = 0; run < runs; run++) {
        uint64_t start = load64(starts, run), left = load64(counts, run);
        if (left > length || start > records->total || left > records->total - start) return -1;
        uint64_t later = load64(starts, MIN(run + 1, runs - 1));
        size_t one = 1;
        uintptr_t next = later < records->total ? (uintptr_t)find(records, stride, later, &one) : 0;
        for (size_t f = 0; f < field_count; f++) {
            size_t width = fields[f].width;
            if (width && left < length)
                memset((char *)fields[f].column.buf + run * length * width, 0, (length - left) * width);
        }
        for (size_t count; (count = left); start += count, left -= count) {
            const char *from = find(records, stride, start, &count);
            for (size_t f = 0, at = (run + 1) * length - left; f < field_count; f++)
                if (fields[f].width)
                    copy_run((char *)fields[f].column.buf + at * fields[f].width,
                             from + fields[f].offset, count, stride, fields[f].width,
                             next - (uintptr_t)from);
        }
    }
    return 0;
}

PyObject *gather_runs(PyObject *self, PyObject *args) {
    Py_buffer starts, counts;
    Py_ssize_t stride, length;
    PyObject *object, *tuple, *result = NULL;
    if (!PyArg_ParseTuple(args, "Ony*y*nO!", &object, &stride, &starts, &counts, &length,
                          &PyTuple_Type, &tuple))
        return NULL;
    size_t runs = (size_t)starts.len / 8, count = (size_t)PyTuple_Size(tuple);
    Records records;
    if (counts.len != starts.len || length < 1 || runs > (size_t)(PY_SSIZE_T_MAX / length)) {
        fail(PyExc_ValueError, "each run needs a start, a count and a positive length");
    } else if (!open_records(object, stride, &records)) {
        Field *fields = parse_fields(tuple, "(nnw*)", stride, runs * length);
        if (fields) {
            int status;
            Py_BEGIN_ALLOW_THREADS
            status = copy_runs(&records, stride, starts.buf, counts.buf, runs, length, fields, count);
            Py_END_ALLOW_THREADS
            release_fields(fields, count);
            result = status ? fail(PyExc_IndexError, "a run is out of range") : Py_NewRef(Py_None);
        }
        close_records(&records);
    }
    PyBuffer_Release(&starts);
    PyBuffer_Release(&counts);
    return result;
}
