/* Numbering the records of several buffers end to end, without copying them. */
#include "records.h"

#define NAME "tabload.Joined"
/* With this many runs for each part, few of them straddle two, so `part_of` rarely branches. */
enum { RUNS_FOR_A_PART = 64, MOST_RUNS = 1 << 16 };

static void free_joined(Joined *joined) {
    for (size_t part = 0; part < joined->parts; part++) PyBuffer_Release(&joined->buffers[part]);
    PyMem_Free(joined->buffers);
    PyMem_Free(joined->origins);
    PyMem_Free(joined->ends);
    PyMem_Free(joined->first);
    PyMem_Free(joined);
}

static void free_capsule(PyObject *capsule) { free_joined(PyCapsule_GetPointer(capsule, NAME)); }

static int fill(Joined *joined, PyObject *tuple, size_t count) {
    size_t runs = MIN(RUNS_FOR_A_PART * (count + 1), MOST_RUNS);
    joined->buffers = PyMem_Calloc(count + 1, sizeof(Py_buffer));
    joined->origins = PyMem_Calloc(count + 1, sizeof(uintptr_t));
    joined->ends = PyMem_Calloc(count + 1, sizeof(uint64_t));
    joined->first = PyMem_Calloc(runs, sizeof(uint32_t));
    if (!joined->buffers || !joined->origins || !joined->ends || !joined->first)
        return PyErr_NoMemory(), -1;
    for (size_t part = 0; part < count; part++) {
        Py_buffer *buffer = &joined->buffers[part];
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, part), buffer, PyBUF_SIMPLE)) return -1;
        joined->parts++;
        joined->origins[part] = (uintptr_t)buffer->buf - joined->total * joined->stride;
        joined->ends[part] = joined->total += (size_t)buffer->len / joined->stride;
    }
    while (joined->total >> joined->bits >= runs) joined->bits++;
    for (uint64_t run = 0, part = 0; run << joined->bits < joined->total; run++) {
        while (run << joined->bits >= joined->ends[part]) part++;
        joined->first[run] = (uint32_t)part;
    }
    return 0;
}

PyObject *join(PyObject *self, PyObject *args) {
    PyObject *tuple, *capsule = NULL;
    Py_ssize_t stride;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &tuple, &stride)) return NULL;
    if (stride < 1) return fail(PyExc_ValueError, "the stride must be positive");
    Joined *joined = PyMem_Calloc(1, sizeof(Joined));
    if (!joined) return PyErr_NoMemory();
    joined->stride = (size_t)stride;
    if (!fill(joined, tuple, (size_t)PyTuple_Size(tuple)))
        capsule = PyCapsule_New(joined, NAME, free_capsule);
    if (!capsule) free_joined(joined);
    return capsule;
}

int open_records(PyObject *object, Py_ssize_t stride, Records *records) {
    records->joined = PyCapsule_IsValid(object, NAME) ? PyCapsule_GetPointer(object, NAME) : NULL;
    if (stride < 1 || (records->joined && records->joined->stride != (size_t)stride))
        return fail(PyExc_ValueError, "the stride must be positive, and the records' own"), -1;
    if (!records->joined && PyObject_GetBuffer(object, &records->buffer, PyBUF_SIMPLE)) return -1;
    records->total =
        records->joined ? records->joined->total : (size_t)(records->buffer.len / stride);
    return 0;
}

void close_records(Records *records) {
    if (!records->joined) PyBuffer_Release(&records->buffer);
}

static int shift_values(const Joined *joined, const void *indices, size_t rows, const void *shifts,
                        void *values) {
    for (size_t i = 0; i < rows; i++) {
        uint64_t index = load64(indices, i);
        if (index >= joined->total) return -1;
        store64(values, i, load64(values, i) + load64(shifts, part_of(joined, index)));
    }
    return 0;
}

PyObject *shift(PyObject *self, PyObject *args) {
    PyObject *capsule, *result = NULL;
    Py_buffer indices, shifts, values;
    if (!PyArg_ParseTuple(args, "Oy*y*w*", &capsule, &indices, &shifts, &values)) return NULL;
    const Joined *joined = PyCapsule_GetPointer(capsule, NAME);
    if (joined && (values.len != indices.len || (size_t)shifts.len != 8 * joined->parts)) {
        fail(PyExc_ValueError, "each index needs one value, and each part one shift");
    } else if (joined) {
        int status;
        Py_BEGIN_ALLOW_THREADS
        status = shift_values(joined, indices.buf, (size_t)indices.len / 8, shifts.buf, values.buf);
        Py_END_ALLOW_THREADS
        result = status ? fail(PyExc_IndexError, "a row is out of range") : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&indices);
    PyBuffer_Release(&shifts);
    PyBuffer_Release(&values);
    return result;
}
