/* The extension module, with one file for each kernel. */
#include "common.h"

#define KERNELS(X) \
    X(gather) X(gather_runs) X(gather_spans) X(hash_keys) X(interleave) X(concat) X(permute) \
    X(shift) X(table_add) X(table_find) X(table_items) X(table_new) X(weave)

#define DECLARE(name) PyObject *name(PyObject *self, PyObject *args);
KERNELS(DECLARE)

#define METHOD(name) {#name, name, METH_VARARGS, NULL},
static PyMethodDef methods[] = {KERNELS(METHOD){NULL, NULL, 0, NULL}};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
