/* Numbering the records of several buffers end to end, without copying them. */
#include "records.h"

#define NAME "tabload.Concat"
/* With this many runs for each part, few of them straddle two, so `part_of` rarely branches. */
enum { RUNS_FOR_A_PART = 64, MOST_RUNS = 1 << 16 };

static void free_concat(Concat *whole) {
    for (size_t part = 0; part < whole->parts; part++) PyBuffer_Release(&whole->buffers[part]);
    PyMem_Free(whole->buffers);
    PyMem_Free(whole->origins);
    PyMem_Free(whole->ends);
    PyMem_Free(whole->first);
    PyMem_Free(whole);
}

static void free_capsule(PyObject *capsule) { free_concat(PyCapsule_GetPointer(capsule, NAME)); }

static int fill(Concat *whole, PyObject *tuple, size_t count) {
    size_t runs = MIN(RUNS_FOR_A_PART * (count + 1), MOST_RUNS);
    whole->buffers = PyMem_Calloc(count + 1, sizeof(Py_buffer));
    whole->origins = PyMem_Calloc(count + 1, sizeof(uintptr_t));
    whole->ends = PyMem_Calloc(count + 1, sizeof(uint64_t));
    whole->first = PyMem_Calloc(runs, sizeof(uint32_t));
    if (!whole->buffers || !whole->origins || !whole->ends || !whole->first)
        return PyErr_NoMemory(), -1;
    for (size_t part = 0; part < count; part++) {
        Py_buffer *buffer = &whole->buffers[part];
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, part), buffer, PyBUF_SIMPLE)) return -1;
        whole->parts++;
        whole->origins[part] = (uintptr_t)buffer->buf - whole->total * whole->stride;
        whole->ends[part] = whole->total += (size_t)buffer->len / whole->stride;
    }
    while (whole->total >> whole->bits >= runs) whole->bits++;
    for (uint64_t run = 0, part = 0; run << whole->bits < whole->total; run++) {
        while (run << whole->bits >= whole->ends[part]) part++;
        whole->first[run] = (uint32_t)part;
    }
    return 0;
}

PyObject *concat(PyObject *self, PyObject *args) {
    PyObject *tuple, *capsule = NULL;
    Py_ssize_t stride;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &tuple, &stride)) return NULL;
    if (stride < 1) return fail(PyExc_ValueError, "the stride must be positive");
    Concat *whole = PyMem_Calloc(1, sizeof(Concat));
    if (!whole) return PyErr_NoMemory();
    whole->stride = (size_t)stride;
    if (!fill(whole, tuple, (size_t)PyTuple_Size(tuple)))
        capsule = PyCapsule_New(whole, NAME, free_capsule);
    if (!capsule) free_concat(whole);
    return capsule;
}

int open_records(PyObject *object, Py_ssize_t stride, Records *records) {
    records->whole = PyCapsule_IsValid(object, NAME) ? PyCapsule_GetPointer(object, NAME) : NULL;
    if (stride < 1 || (records->whole && records->whole->stride != (size_t)stride))
        return fail(PyExc_ValueError, "the stride must be positive, and the records' own"), -1;
    if (!records->whole && PyObject_GetBuffer(object, &records->buffer, PyBUF_SIMPLE)) return -1;
    records->total =
        records->whole ? records->whole->total : (size_t)(records->buffer.len / stride);
    return 0;
}

void close_records(Records *records) {
    if (!records->whole) PyBuffer_Release(&records->buffer);
}

static int shift_values(const Concat *whole, const void *indices, size_t rows, const void *shifts,
                        void *values) {
    for (size_t i = 0; i < rows; i++) {
        uint64_t index = load64(indices, i);
        if (index >= whole->total) return -1;
        store64(values, i, load64(values, i) + load64(shifts, part_of(whole, index)));
    }
    return 0;
}

PyObject *shift(PyObject *self, PyObject *args) {
    PyObject *capsule, *result = NULL;
    Py_buffer indices, shifts, values;
    if (!PyArg_ParseTuple(args, "Oy*y*w*", &capsule, &indices, &shifts, &values)) return NULL;
    const Concat *whole = PyCapsule_GetPointer(capsule, NAME);
    if (whole && (values.len != indices.len || (size_t)shifts.len != 8 * whole->parts)) {
        fail(PyExc_ValueError, "each index needs one value, and each part one shift");
    } else if (whole) {
        int status;
        Py_BEGIN_ALLOW_THREADS
        status = shift_values(whole, indices.buf, (size_t)indices.len / 8, shifts.buf, values.buf);
        Py_END_ALLOW_THREADS
        result = status ? fail(PyExc_IndexError, "a row is out of range") : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&indices);
    PyBuffer_Release(&shifts);
    PyBuffer_Release(&values);
    return result;
}
