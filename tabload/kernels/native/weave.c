/* Two sequences of row numbers, merged evenly. */
#include "common.h"

/* Whether `out` took exactly the rows of both. */
static int weave_run(const char *first, size_t firsts, const char *second, size_t seconds,
                     uint64_t share, uint64_t total, uint64_t phase, void *out) {
    size_t i = 0, j = 0;
    uint64_t rest = total - share;
    /* Both are read and one is kept, since a branch on the turn would often be mispredicted. */
    for (size_t safe; (safe = MIN(firsts - i, seconds - j));) {
        for (size_t at = i + j, end = at + safe; at < end; at++) {
            uint64_t turn = phase >= rest, a = load64(first, i), b = load64(second, j);
            store64(out, at, b ^ ((a ^ b) & -turn));
            phase = MIN(phase - rest, phase + share); /* too small a phase wraps to a huge one */
            i += turn, j += 1 - turn;
        }
    }
    for (size_t at = i + j; at < firsts + seconds; at++) {
        int turn = phase >= rest;
        if (turn ? i == firsts : j == seconds) return 0;
        store64(out, at, turn ? load64(first, i++) : load64(second, j++));
        phase = turn ? phase - rest : phase + share;
    }
    return 1;
}

PyObject *weave(PyObject *self, PyObject *args) {
    Py_buffer first, second, out;
    long long share, total, phase;
    int fits = 0;
    if (!PyArg_ParseTuple(args, "y*y*LLLw*", &first, &second, &share, &total, &phase, &out))
        return NULL;
    if (0 < share && share < total && total <= 1LL << 62 && 0 <= phase && phase < total &&
        out.len == first.len + second.len) {
        Py_BEGIN_ALLOW_THREADS
        fits = weave_run(first.buf, (size_t)first.len / 8, second.buf, (size_t)second.len / 8,
                         (uint64_t)share, (uint64_t)total, (uint64_t)phase, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&first);
    PyBuffer_Release(&second);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : fail(PyExc_ValueError, "the lengths do not suit the share");
}
