/* Two sequences of row numbers, merged evenly. */
#include "common.h"

#ifdef CHOOSE_AVX2_AT_RUN_TIME
#include <immintrin.h>

/* Four places at a time, while both have four rows left. Returns the phase after them. */
__attribute__((target("avx2,popcnt"))) static uint64_t weave_fours(
    const char *first, size_t firsts, size_t *from_first, const char *second, size_t seconds,
    size_t *from_second, uint64_t share, uint64_t total, uint64_t phase, char *out) {
    uint64_t spread[16][4], phases[4]; /* for each set of turns, the halves that each place takes */
    for (unsigned turns = 0; turns < 16; turns++)
        for (uint64_t place = 0, taken = 0; place < 4; taken += turns >> place++ & 1)
            spread[turns][place] = 2 * taken | (2 * taken + 1) << 32;
    for (uint64_t place = 0; place < 4; place++) phases[place] = (phase + place * share) % total;
#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))
#define ALL(value) _mm256_set1_epi64x((long long)(value))
    __m256i now = LOAD(phases), step = ALL(4 * share % total);
    size_t i = 0, j = 0;
    while (i + 4 <= firsts && j + 4 <= seconds) {
        __m256i turn = _mm256_cmpgt_epi64(now, ALL(total - share - 1));
        unsigned turns = (unsigned)_mm256_movemask_pd(_mm256_castsi256_pd(turn));
        __m256i a = _mm256_permutevar8x32_epi32(LOAD(first + 8 * i), LOAD(spread[turns]));
        __m256i b = _mm256_permutevar8x32_epi32(LOAD(second + 8 * j), LOAD(spread[turns ^ 15]));
        _mm256_storeu_si256((__m256i *)(out + 8 * (i + j)), _mm256_blendv_epi8(b, a, turn));
        size_t taken = (size_t)__builtin_popcount(turns);
        i += taken, j += 4 - taken;
        now = _mm256_add_epi64(now, step);
        __m256i past = _mm256_cmpgt_epi64(now, ALL(total - 1));
        now = _mm256_sub_epi64(now, _mm256_and_si256(past, ALL(total)));
    }
    *from_first = i, *from_second = j;
    return (uint64_t)_mm256_extract_epi64(now, 0);
}
#endif

/* Whether `out` took exactly the rows of both. */
static int weave_run(const char *first, size_t firsts, const char *second, size_t seconds,
                     uint64_t share, uint64_t total, uint64_t phase, void *out) {
    size_t i = 0, j = 0;
#ifdef CHOOSE_AVX2_AT_RUN_TIME
    if (__builtin_cpu_supports("avx2"))
        phase = weave_fours(first, firsts, &i, second, seconds, &j, share, total, phase, out);
#endif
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
